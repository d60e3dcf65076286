"""The fields of every route, internal ones too, as the OpenAPI document describes them."""

from ekiden_frontend.api.routes import make_routes
from ekiden_frontend.http.openapi import describe_routes
from tools.experiments.request_fields import body_fields

DOCUMENT = describe_routes(make_routes(is_debugging=True, takes_updates=True), has_key=False)
FIELDS = list(body_fields(DOCUMENT))
PUBLIC_FIELDS = [field for field in FIELDS if not field.route.startswith("/internal/")]
PARAMETERS = [
    (method.upper(), path, parameter)
    for path, operations in DOCUMENT["paths"].items()
    for method, operation in operations.items()
    for parameter in operation["parameters"]
]


def outermost(field):
    """The field of the body that it is in. The tokens API reports its `sampling_params` as if they were the body's."""
    return field.name.removeprefix("sampling_params.").split(".")[0].removesuffix("[]")
