"""Opens a folder's safetensors files with the reader for their format."""

from pathlib import Path

from ekiden_engine.checkpoint.weights import Checkpoint


def open_safetensors(folder: Path, paths: list[Path]) -> Checkpoint:
    return Checkpoint(paths)
