"""Kills an engine while a request is certainly open on it."""

import contextlib
import json

import psutil

from tests.support.processes import wait_until


def call_through_a_kill(server, engine_id, path, body):
    """The reply to a request whose engine is frozen before it is sent, and killed once it is open.

    This returns when the engine has been replaced.
    """
    server.wait_until_idle()
    engine, states = psutil.Process(server.engines("pid")[engine_id]), server.engines("state")
    with server.counting("failovers", "restarts") as growth:
        engine.suspend()
        with contextlib.closing(server.send(path, body)) as connection:
            try:
                # The server answers this only once it has given up on the frozen engine's counters, long after it has
                # passed on the request before it. The count of failovers confirms that.
                server.ok("/admin/engines")
            finally:
                engine.kill()
            response = connection.getresponse()
            reply = json.loads(response.read())
        assert response.status == 200, reply
        wait_until(lambda: server.engines("state") == states and server.engines("pid")[engine_id] != engine.pid)
    assert growth["failovers"][engine_id] > 0
    assert growth["restarts"][engine_id] == 1
    return reply
