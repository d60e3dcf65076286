"""An engine's options as the user gives them. `EngineInfo` is the same with the blanks filled in."""

from typing import Literal, get_args

from msgspec import Struct

from ekiden_engine.models.config import ModelConfig
from ekiden_transport.errors import StartupError

Device = Literal["auto", "cpu", "cuda"]
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
BLOCK_SIZE = 16


class EngineConfig(Struct, frozen=True, kw_only=True):
    model: str
    device: Device = "auto"
    threads: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 512
    max_num_queued_reqs: int = 1024
    kv_tokens: int | None = None
    enable_prefix_caching: bool = True

    def __post_init__(self) -> None:
        for name in ("threads", "max_model_len", "max_num_seqs", "max_num_batched_tokens", "max_num_queued_reqs"):
            self._check_at_least(name, 1)
        self._check_at_least("kv_tokens", BLOCK_SIZE)
        if self.device not in get_args(Device):
            raise StartupError(f"--device must be one of {', '.join(get_args(Device))}, not {self.device!r}")
        if self.device == "cuda":
            raise StartupError("this version has no GPU backend; use --device cpu")

    def context_len(self, model: ModelConfig) -> int:
        if self.max_model_len is not None and self.max_model_len > model.max_positions:
            raise StartupError(f"--max-model-len {self.max_model_len} is above the model's {model.max_positions}")
        return self.max_model_len or model.max_positions

    def _check_at_least(self, name: str, minimum: int) -> None:
        if (value := getattr(self, name)) is not None and (not isinstance(value, int) or value < minimum):
            raise StartupError(f"--{name.replace('_', '-')} must be an integer of at least {minimum}, not {value!r}")
