"""`LLM` and `ekiden run-batch` against the HTTP server on the same requests, and a batch's memory by its length."""

import asyncio
import contextlib
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import psutil
import typer

from ekiden import LLM

from .servers import MODEL, running, serve_command, session
from .tiny import save_tiny_model

_OPTIONS = {"max_tokens": 32, "seed": 0, "ignore_eos": True}
_TOKENS_ONLY_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 256,
}

Run = tuple[float, list[str]]  # The seconds from being ready to the last answer, and the answers.


def _over_http(model: str, load_format: str, prompts: list[str]) -> Run:
    async def complete_all(url: str) -> Run:
        async with session(url) as http:

            async def complete(prompt: str) -> str:
                async with http.post("/v1/completions", json={"prompt": prompt} | _OPTIONS) as response:
                    return str((await response.json())["choices"][0]["text"])

            start_s = time.perf_counter()
            texts = await asyncio.gather(*map(complete, prompts))
            return time.perf_counter() - start_s, texts

    with running(serve_command(model, "--device=cpu", f"--load-format={load_format}")) as server:
        return asyncio.run(complete_all(server.url))


def _in_a_script(model: str, load_format: str, prompts: list[str]) -> Run:
    with LLM(model, device="cpu", load_format=load_format) as llm:
        start_s = time.perf_counter()
        outputs = llm.generate(prompts, _OPTIONS, progress=False)
        return time.perf_counter() - start_s, [output.text for output in outputs]


def _as_a_batch(model: str, load_format: str, prompts: list[str]) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        bodies = ({"prompt": prompt} | _OPTIONS for prompt in prompts)
        duration_s, _ = _run_batch(Path(folder), bodies, model, f"--load-format={load_format}")
        results = map(json.loads, Path(folder, "out.jsonl").read_bytes().splitlines())
        return duration_s, [each["response"]["body"]["choices"][0]["text"] for each in results]


def _run_batch(folder: Path, bodies: Iterable[dict[str, Any]], *arguments: str) -> tuple[float, int]:
    """The seconds that the command reports, and the peak of its own resident bytes, without the engine's."""
    with (folder / "in.jsonl").open("w") as file:
        for index, body in enumerate(bodies):
            print(json.dumps({"custom_id": f"request-{index:032}", "url": "/v1/completions", "body": body}), file=file)
    files = "-i", str(folder / "in.jsonl"), "-o", str(folder / "out.jsonl")
    command = [sys.executable, "-m", "ekiden", "run-batch", *arguments, *files, "--device=cpu", "--log-level=error"]
    peak_bytes = 0
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                peak_bytes = max(peak_bytes, psutil.Process(process.pid).memory_info().rss)
            time.sleep(0.1)
        _, log = process.communicate()
    finished = re.search(r"Finished in ([\d.]+) s", log)
    if process.returncode or not finished:
        raise RuntimeError(log)
    return float(finished[1]), peak_bytes


def _compare_speeds(model: str, load_format: str, num_requests: int, rounds: int) -> None:
    """Each run starts its own engine, as a batch must, so that none has a warm cache."""
    prompts = [f"{index} runners met at the start of a relay race, and the first one" for index in range(num_requests)]
    contenders = {"HTTP server": _over_http, "LLM": _in_a_script, "run-batch": _as_a_batch}
    names = list(contenders)
    runs: dict[str, list[Run]] = {name: [] for name in names}
    for round in range(rounds):
        for place in range(len(names)):
            name = names[(round + place) % len(names)]
            runs[name].append(contenders[name](model, load_format, prompts))
    server = runs[names[0]]
    print("| | Output tokens/s | Against the server | Each round | Same answers |")
    for name, own in runs.items():
        speed = num_requests * _OPTIONS["max_tokens"] / statistics.median(duration_s for duration_s, _ in own)
        ratios = [theirs[0] / ours[0] for theirs, ours in zip(server, own, strict=True)]
        each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
        is_same = all(texts == server[0][1] for _, texts in own)
        print(f"| {name} | {speed:.0f} | {statistics.median(ratios):.2f} | {each} | {is_same} |")


def _compare_lengths(lengths: Iterable[int]) -> None:
    print("| Lines | Peak memory of run-batch, MiB | Lines/s |")
    for num_lines in lengths:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(_TOKENS_ONLY_CONFIG))
            bodies = ({"prompt": [index % 256] * 8, "max_tokens": 1} for index in range(num_lines))
            duration_s, peak_bytes = _run_batch(Path(folder), bodies, folder, "--load-format=dummy", "--tokens-only")
        print(f"| {num_lines:,} | {peak_bytes / 2**20:.0f} | {num_lines / duration_s:.0f} |")


def main(
    model: str = MODEL, requests: int = 64, tiny_requests: int = 1000, rounds: int = 3, lines: int = 40_000
) -> None:
    """A count of 0 leaves out its part."""
    if rounds and requests:
        _compare_speeds(model, "auto", requests, rounds)
    if rounds and tiny_requests:
        print("With a tiny model, so that the work around the engine counts:")
        with tempfile.TemporaryDirectory() as folder:
            _compare_speeds(save_tiny_model(model, Path(folder)), "dummy", tiny_requests, rounds)
    if lines:
        _compare_lengths([2000, lines])


if __name__ == "__main__":
    typer.run(main)
