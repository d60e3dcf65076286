"""Decoding speed under a JSON schema, against the same requests without one, in alternating runs."""

import asyncio
import statistics
import time
from typing import Any

import typer

from .servers import EKIDEN, running, session

_OUTPUT_TOKENS = 96
_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["runner", "coach", "judge"]},
        "motto": {"type": "string", "maxLength": 60},
    },
    "required": ["name", "age", "role", "motto"],
    "additionalProperties": False,
}
_SCHEMA = {"type": "array", "items": _PERSON, "minItems": 20}  # Long enough that no output ends early.


async def _tokens_per_s(url: str, streams: int, fields: dict[str, Any]) -> float:
    async with session(url) as http:

        async def complete(seed: int) -> int:
            body = {"prompt": "A relay team, as JSON:", "seed": seed, "max_tokens": _OUTPUT_TOKENS, "ignore_eos": True}
            async with http.post("/v1/completions", json=body | fields, raise_for_status=True) as response:
                return int((await response.json())["usage"]["completion_tokens"])

        start = time.perf_counter()
        return sum(await asyncio.gather(*map(complete, range(streams)))) / (time.perf_counter() - start)


def main(rounds: int = 5) -> None:
    contenders: list[dict[str, Any]] = [{}, {"guided_json": _SCHEMA}]
    with running(EKIDEN) as server:
        print("| Streams | Free | With the schema | Ratio |")
        for streams in (1, 16):
            _, *runs = [
                [asyncio.run(_tokens_per_s(server.url, streams, each)) for each in contenders]
                for _ in range(rounds + 1)
            ]
            free, constrained = map(statistics.median, zip(*runs, strict=True))
            print(f"| {streams} | {free:.1f} | {constrained:.1f} | {constrained / free:.2f} |")


if __name__ == "__main__":
    typer.run(main)
