"""A user's program, written against the first release of the client library. It must go on running unchanged.

As a script, it takes the keywords of `run` as JSON, and prints what it saw and where its modules came from.
"""

import asyncio
import json
import sys

import msgspec

import ekiden

PROMPT = "Pass the sash. " * 20
SEEDED = {"max_tokens": 8, "seed": 1, "ignore_eos": True}
ENDLESS = {"max_tokens": 30000, "ignore_eos": True}
HELLO_TOKEN_ID = 19556
SAYS_HELLO = {"max_tokens": 8, "temperature": 0, "logit_bias": {HELLO_TOKEN_ID: 100}}
SCHEMA = {"type": "object", "properties": {"leg": {"enum": [1, 2]}}, "required": ["leg"], "additionalProperties": False}

OPTIONS = {
    "greedy": {"max_tokens": 8, "temperature": 0},
    "sampled": SEEDED | {"n": 2, "temperature": 0.8, "top_p": 0.9, "top_k": 40, "min_p": 0.01},
    "penalized": SEEDED | {"repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": 0.5},
    "scored": SEEDED | {"logprobs": 2, "prompt_logprobs": 1},
    "restricted": SEEDED | {"allowed_token_ids": [100, 200, 300]},
    "salted": SEEDED | {"cache_salt": "salt", "priority": 1},
    "bad word": SAYS_HELLO | {"bad_words": ["Hello"]},
    "stop string": SAYS_HELLO | {"stop": ["oH"], "include_stop_str_in_output": True},
    "stop token": SAYS_HELLO | {"stop_token_ids": [HELLO_TOKEN_ID], "min_tokens": 2},
    "special token": SEEDED | {"logit_bias": {1: 100}, "skip_special_tokens": False},
    "schema": {"max_tokens": 200, "seed": 1, "structured_outputs": {"json": SCHEMA}},
    "choice": {"max_tokens": 20, "seed": 1, "structured_outputs": {"choice": ["red", "blue"]}},
}


def run(prefill_address, decode_address, embedding_address, key):
    """Use every method of both clients. Nothing in the result but `metrics` differs from one run to the next."""
    with (
        ekiden.Client(prefill_address, cluster_key=key) as prefill,
        ekiden.Client(decode_address, cluster_key=key) as decode,
        ekiden.Client(embedding_address) as embedder,
    ):
        seen = {"abort": abort(decode), "reset": reset(decode), "errors": errors(decode, prefill)}
        prefill.reset()
        decode.reset()
        seen["handoff"] = hand_off(prefill, decode)
        seen["options"] = {
            name: decode.generate_batch([PROMPT], request_id=name, **options) for name, options in OPTIONS.items()
        }
        seen["stream"] = joined(decode.generate(PROMPT, **SEEDED))
        seen["batch"] = decode.generate_batch(["Hello", [5, 6, 7], ["Hello", [8]]], request_id="batch", **SEEDED)
        seen["embed"] = embedder.embed([[5, 6, 7], [8]], dimensions=4, truncate_prompt_tokens=2)
        seen["async"] = asyncio.run(use_async_clients(prefill_address, decode_address, key))
        seen["info"] = decode.info
        seen["metrics"] = metrics_when_idle(decode)
    return as_json(seen)


def abort(client):
    stream = client.generate("Hello", request_id="endless", n=2, **ENDLESS)
    next(stream)
    client.abort("endless")
    return [piece.finish_reason for piece in stream if piece.finish_reason]


def reset(client):
    stream = client.generate("Hello", **ENDLESS)
    next(stream)
    client.reset()
    return list(stream)[-1].finish_reason


def errors(client, other):
    """The client finds the first two mistakes itself, and the engine the third."""

    def error_of(action):
        try:
            action()
        except ekiden.EkidenError as error:
            return [type(error).__name__, getattr(error, "param", None)]
        return None

    return {
        "bad option": error_of(lambda: next(client.generate("Hello", top_p=2))),
        "no reservation": error_of(lambda: next(client.start_generate("unknown"))),
        "bad ticket": error_of(lambda: other.remote_send(PROMPT, begin=0, end=-1, ticket="mistyped")),
    }


def hand_off(prefill, decode):
    room = decode.prep_recv(PROMPT, end=-1, **SEEDED)
    prefill.remote_send(PROMPT, begin=room.prefix_matched_length, end=-1, ticket=room.ticket)
    answer = joined(decode.start_generate(room.request_id))
    metrics = decode.metrics()
    return {"answer": answer, "handoffs": metrics.handoffs, "prefill_tokens": metrics.prefill_tokens}


async def use_async_clients(prefill_address, decode_address, key):
    async with (
        ekiden.AsyncClient(prefill_address, cluster_key=key) as prefill,
        ekiden.AsyncClient(decode_address, cluster_key=key) as decode,
    ):
        room = await decode.prep_recv(PROMPT, end=-1, cache_salt="async", **SEEDED)
        await prefill.remote_send(PROMPT, room.prefix_matched_length, -1, room.ticket, cache_salt="async")
        handed_off = joined([piece async for piece in decode.start_generate(room.request_id)])
        streamed = joined([piece async for piece in decode.generate(PROMPT, **SEEDED)])
        batch = await decode.generate_batch(["Hello"], request_id="batch", **SEEDED)
        handoffs = (await decode.metrics()).handoffs
    return {"handed off": handed_off, "streamed": streamed, "batch": batch, "handoffs": handoffs}


def metrics_when_idle(client):
    while True:
        metrics = client.metrics()
        if not (metrics.running or metrics.waiting or metrics.leases or metrics.held_blocks):
            return metrics


def joined(stream):
    """A stream's answer, however it was cut into pieces."""
    pieces = list(stream)
    return {
        "token_ids": [token_id for piece in pieces for token_id in piece.token_ids],
        "text": "".join(piece.text for piece in pieces),
        "finish_reason": pieces[-1].finish_reason,
    }


def as_json(value):
    """The value as JSON has it, with every field of a struct, even one that is at its default."""
    if isinstance(value, msgspec.Struct):
        return as_json(msgspec.structs.asdict(value))
    if isinstance(value, dict):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    return value


if __name__ == "__main__":
    result = run(**json.loads(sys.argv[1]))
    files = [module.__file__ for name, module in sys.modules.items() if name.startswith("ekiden")]
    print(json.dumps(result | {"module files": files}))
