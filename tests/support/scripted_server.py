"""An OpenAI-compatible server with known delays, and an event loop on which those delays are exact."""

import asyncio
import json
import selectors

from aiohttp import web


class _SkippingSelector(selectors.DefaultSelector):
    now_s = 0.0

    def select(self, timeout=None):
        if not (events := super().select(0)):
            assert timeout is not None, "nothing is left to wait for"
            self.now_s += timeout
        return events


class VirtualLoop(asyncio.SelectorEventLoop):
    """Time passes only when nothing can run. Use Unix sockets: what is written to one can be read at once."""

    def __init__(self):
        self._skipping = _SkippingSelector()
        super().__init__(self._skipping)

    def time(self):
        return self._skipping.now_s


def event(**fields):
    return f"data: {json.dumps(fields)}\n\n".encode()


def text(text="a", finish=None):
    return event(choices=[{"text": text, "finish_reason": finish}])


def usage(tokens):
    counts = {"completion_tokens": tokens, "prompt_tokens": 10, "prompt_tokens_details": {"cached_tokens": 4}}
    return event(choices=[], usage=counts)


def steady(tokens, first_s=0.2, gap_s=0.01, merged=1):
    """A script is seconds to wait and bytes to send. A status refuses the request, and None cuts the connection."""
    script = [float(first_s)]
    for _ in range(tokens // merged - 1):
        script += [text("a" * merged), float(gap_s * merged)]
    return [*script, text("a" * merged, "length"), usage(tokens), b"data: [DONE]\n\n"]


class ScriptedServer:
    """`script` gets a request's index and its `max_tokens`. Each host's first request is a warm-up, and is apart."""

    def __init__(self, script, key=None):
        self.requests = []
        self._script = script
        self._key = key
        self._warm_hosts = set()
        app = web.Application()
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/{route:.*}", self._complete)
        self.runner = web.AppRunner(app, access_log=None, handler_cancellation=True)

    async def _models(self, _):
        return web.json_response({"data": [{"id": "listed"}]})

    async def _complete(self, request):
        if request.headers.get("authorization") != (self._key and f"Bearer {self._key}"):
            return web.json_response({"error": {"message": "wrong\nkey"}}, status=401)
        body = await request.json()
        if request.host in self._warm_hosts:
            script = self._script(len(self.requests), body["max_tokens"])
            self.requests.append(body | {"host": request.host, "path": request.path})
        else:
            self._warm_hosts.add(request.host)
            script = steady(body["max_tokens"], 0, 0)
        if isinstance(script, int):
            return web.json_response({"error": {"message": "full"}}, status=script)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for step in script:
            if step is None:
                request.transport.close()
            else:
                await (response.write(step) if isinstance(step, bytes) else asyncio.sleep(step))
        return response
