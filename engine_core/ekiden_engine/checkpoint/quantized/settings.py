"""Reads how a safetensors checkpoint is quantized, and refuses by name a format that has no reader."""

from pathlib import Path
from typing import Any

from ekiden_engine.checkpoint.settings import refuse_unsupported


def read_quantization(folder: Path, config: dict[str, Any]) -> Any:
    """The format that `config`, the contents of config.json, declares. None if it is not quantized."""
    refuse_unsupported(config, {"quantization_config": ()})
