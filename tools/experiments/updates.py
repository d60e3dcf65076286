"""The time that an update of the weights takes: from a folder, between a pause and the first token afterwards."""

import json
import shutil
import statistics
import tempfile
import time
import urllib.request
from pathlib import Path

import typer
from safetensors.torch import load_file, save_file

from ekiden_engine.checkpoint.files import locate_model

from .servers import MODEL, running, serve_command


def _post_s(url: str, **body: object) -> float:
    start = time.perf_counter()
    with urllib.request.urlopen(url, json.dumps(body).encode()) as reply:
        reply.read()
    return time.perf_counter() - start


def _save_scaled(source: Path, folder: Path, factor: float) -> Path:
    """A copy of a model in which every tensor differs."""
    folder.mkdir()
    for path in source.glob("*.safetensors"):
        save_file({name: each * factor for name, each in load_file(path).items()}, folder / path.name)
    for path in source.glob("*.safetensors.index.json"):
        shutil.copy(path, folder)
    return folder


def main(model: str = MODEL, engines: int = 1, rounds: int = 7) -> None:
    command = serve_command(model, "--enable-weight-updates", f"--engines={engines}")
    with tempfile.TemporaryDirectory() as scratch, running(command) as server:
        folders = [_save_scaled(locate_model(model), Path(scratch, str(each)), each) for each in (1.01, 0.99)]
        updates_s, totals_s = [], []
        for round in range(rounds):
            pause_s = _post_s(f"{server.url}/pause")
            updates_s.append(_post_s(f"{server.url}/update_weights", weight_dir=str(folders[round % 2])))
            resume_s = _post_s(f"{server.url}/resume")
            token_s = _post_s(f"{server.url}/v1/completions", prompt=[1], max_tokens=1)
            totals_s.append(pause_s + updates_s[-1] + resume_s + token_s)
    for name, seconds in (("/update_weights", updates_s), ("from /pause to the next token", totals_s)):
        print(f"{name}: median {statistics.median(seconds):.2f} s, first {seconds[0]:.2f} s, most {max(seconds):.2f} s")


if __name__ == "__main__":
    typer.run(main)
