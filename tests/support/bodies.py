"""Request bodies, and the comparison of a fleet's replies with a single engine's."""

import itertools

from tests.support.engines import random_tokens

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
SAMPLING = {"max_tokens": 12, "seed": 3, "ignore_eos": True, "return_token_ids": True}

_seeds = itertools.count(1000)


def fresh_prompt(length):
    """One that no server has seen."""
    return random_tokens(next(_seeds), length, 49152)


def completion(length, **fields):
    return SAMPLING | {"prompt": fresh_prompt(length), "logprobs": 2} | fields


def chat(num_words, **fields):
    content = " ".join(map(str, fresh_prompt(num_words)))
    return SAMPLING | {"messages": [{"role": "user", "content": content}], "logprobs": True, "top_logprobs": 2} | fields


def essence(reply):
    return reply["choices"], {name: count for name, count in reply["usage"].items() if name.endswith("tokens")}


def join_chunks(whole, piece):
    """What a client makes of two chunks. Servers merge some when their reader is behind."""
    if isinstance(whole, dict) and isinstance(piece, dict):
        return {
            key: piece[key] if key == "index" else join_chunks(whole.get(key), piece.get(key)) for key in whole | piece
        }
    return piece if whole is None else whole if piece is None else whole + piece


def joined_choices(chunks):
    choices = {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        if calls := choice.get("delta", {}).pop("tool_calls", None):
            choice["calls"] = "".join(
                call["function"].get("name", "") + call["function"]["arguments"] for call in calls
            )
        choices[choice["index"]] = join_chunks(choices.get(choice["index"]), choice)
    return [choices[index] for index in sorted(choices)]


def streamed_essence(server, path, body):
    *chunks, last = server.events(path, body | {"stream_options": {"include_usage": True}})
    return essence(last | {"choices": joined_choices(chunks)})


def assert_answers_like(single, fleet):
    for path, body in [
        (COMPLETIONS, completion(700, temperature=0)),
        (COMPLETIONS, completion(1)),
        (COMPLETIONS, completion(2, max_tokens=0)),
        (COMPLETIONS, completion(17, n=3, repetition_penalty=1.5, frequency_penalty=1, logit_bias={"7": 6})),
        (COMPLETIONS, completion(33, echo=True)),
        (COMPLETIONS, completion(1, prompt=[fresh_prompt(300), fresh_prompt(16)], n=2, stop=["e", "a"])),
        (COMPLETIONS, completion(40, ignore_eos=False, logit_bias={"2": 100}, min_tokens=2)),
        (CHAT, chat(60, top_k=40)),
    ]:
        assert essence(fleet.ok(path, body)) == essence(single.ok(path, body))
        body |= {"cache_salt": "cold"}
        assert streamed_essence(fleet, path, body) == streamed_essence(single, path, body)
