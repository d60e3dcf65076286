"""The bound on the parameters in a route's path and query."""

import functools

from starlette.requests import Request
from starlette.responses import Response

from ekiden_frontend.generation.bounds import MAX_NAME_CHARS
from ekiden_frontend.http.openapi import QUERY_PARAMETERS
from ekiden_frontend.http.route import Route
from ekiden_frontend.service import Service
from ekiden_transport.protocol.validation import check_size


def with_bounded_parameters(route: Route) -> Route:
    """The same route, which first checks the length of each of its parameters."""
    in_query = QUERY_PARAMETERS.get(route.path, ())
    if "{" not in route.path and not in_query:
        return route

    @functools.wraps(route.handler)
    async def handler(service: Service, request: Request) -> Response:
        given = request.path_params | {name: request.query_params.get(name, "") for name in in_query}
        for name, value in given.items():
            check_size(name, value, MAX_NAME_CHARS)
        return await route.handler(service, request)

    return route._replace(handler=handler)
