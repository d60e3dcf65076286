"""What a router makes of each answer to its health check, with a scripted server in the endpoint's place."""

import asyncio

from aiohttp import web
from aiohttp.test_utils import TestServer

from ekiden_frontend.fleet.remote.ekiden_endpoint import EkidenEndpoint
from ekiden_frontend.fleet.remote.endpoint import open_session
from tests.support.engines import make_info


def states_after(*checks):
    """The endpoint's state after each check, which is a list of the server's answers."""
    info, answers = make_info(), []

    async def list_models(request):
        answer = answers.pop(0)
        if answer == "hang up":
            request.transport.abort()
        fingerprint = info.fingerprint | ({"weights": "newer"} if answer == "other weights" else {})
        status = answer if isinstance(answer, int) else 200
        return web.json_response({"data": [{"ekiden_fingerprint": fingerprint}]}, status=status)

    async def run():
        app = web.Application()
        app.router.add_get("/v1/models", list_models)
        async with TestServer(app) as server, open_session(None) as session:
            endpoint, states = EkidenEndpoint(str(server.make_url("")), session, info), []
            for check in checks:
                answers.extend(check)
                if not check:
                    await server.close()
                await endpoint.check_health()
                assert not answers
                states.append("closed" if endpoint.closed.is_set() else "ready" if endpoint.is_reachable else "busy")
            return states

    return asyncio.run(run())


def test_an_endpoint_that_refuses_or_drops_a_check_keeps_its_requests():
    assert states_after([503], [200], ["hang up"] * 3 + [200]) == ["busy", "ready", "ready"]


def test_one_that_has_gone_or_has_other_weights_is_closed():
    assert states_after([200], []) == ["ready", "closed"]
    assert states_after(["other weights"]) == ["closed"]
