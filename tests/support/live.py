"""Calls to a server whose weights change, and what its answers are compared by."""

import contextlib
import json

from tests.support.processes import wait_until

PROMPT = list(range(100, 140))
BODIES = [
    {"prompt": PROMPT + [seed], "seed": seed, "max_tokens": 16, "ignore_eos": True, "logprobs": 1}  # noqa: RUF005
    for seed in range(4)
]
GREEDY = {"prompt": PROMPT, "temperature": 0, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}


def bits_of(reply):
    return reply["system_fingerprint"], [(each["text"], each["logprobs"]) for each in reply["choices"]]


def answers(server, **fields):
    return [bits_of(server.ok("/v1/completions", body | fields)) for body in BODIES]


def greedy_tokens(server, num_tokens, after=(), **fields):
    """Each token of the answer to `GREEDY`, with its logprob."""
    body = GREEDY | fields | {"prompt": [*PROMPT, *after], "max_tokens": num_tokens}
    return _scored_tokens(server.ok("/v1/completions", body))


def update(server, folder, **fields):
    return server.ok("/update_weights", {"weight_dir": str(folder)} | fields)["weight_version"]


def version_of(server):
    return server.ok("/weight_info")["weight_version"]


def wait_for_replacements(server, killed_pids):
    wait_until(lambda: set(server.engines("state")) == {"ready"} and set(killed_pids).isdisjoint(server.engines("pid")))


def reply_to(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        return response.status, json.loads(response.read())


class EndlessStream:
    """A greedy completion that stays open until it is aborted. It has begun to generate once this is made."""

    def __init__(self, server, id="endless", **fields):
        self.chunks = []
        self._server, self._id = server, id
        body = GREEDY | fields | {"max_tokens": 30000, "stream": True, "request_id": id}
        self._connection = server.send("/v1/completions", body)
        self._response = self._connection.getresponse()
        self.read_until(lambda chunk: True)

    @property
    def tokens(self):
        return [token for chunk in self.chunks for token in _scored_tokens(chunk)]

    def read_until(self, is_wanted):
        """The first chunk from here on that is wanted, or None at the stream's end."""
        for line in self._response:
            if line.startswith(b"data: {"):
                self.chunks.append(json.loads(line[6:]))
                if is_wanted(self.chunks[-1]):
                    return self.chunks[-1]
        return None

    def abort(self):
        """Read all that is left, and return the last choice."""
        self._server.ok("/abort_requests", {"request_ids": [self._id]})
        return self.read_to_end()

    def read_to_end(self):
        with contextlib.closing(self._connection):
            self.read_until(lambda chunk: False)
        assert "error" not in self.chunks[-1], self.chunks[-1]
        return self.chunks[-1]["choices"][0]


def _scored_tokens(reply):
    (choice,) = reply["choices"]
    return list(zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True))
