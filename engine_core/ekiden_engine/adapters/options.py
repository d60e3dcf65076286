"""Reads `adapter_config.json`: refuses what is not plain LoRA, and says how each module's update is scaled."""

import json
import math
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ekiden_transport.errors import InvalidRequestError, first_line

_MOST_BYTES = 1 << 20
_LONGEST_SHOWN = 200
_LONGEST_PATTERN = 256

# The options that change what an adapter computes. Each is off when it is missing, null, false or empty.
_LACKING = (
    "alora_invocation_tokens",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "target_parameters",
    "trainable_token_indices",
)
# PEFT names each new variant `use_...` or `..._config`, so one that is not known here is refused too.
_HARMLESS_VARIANTS = ("use_rslora", "eva_config", "megatron_config", "runtime_config", "velora_config")
# These only say how an adapter began, which `init_lora_weights` tells.
_START_OPTIONS = ("astra_config", "corda_config", "loftq_config", "lora_ga_config")
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")  # The others alter the base's weights.

_Alpha = Annotated[float, Meta(ge=-1e9, le=1e9)]


class Scaling(Struct, frozen=True):
    """The options that weigh an update. Ranks come from the tensors, so `r` and `rank_pattern` are not needed."""

    lora_alpha: _Alpha = 8
    use_rslora: bool | None = False
    alpha_pattern: dict[str, _Alpha] | None = None


class Options:
    """An adapter's config, which has been checked."""

    def __init__(self, path: Path) -> None:
        values = _read_object(path)
        _refuse_lacking(values)
        try:
            self._scaling = msgspec.convert(values, Scaling)
        except msgspec.ValidationError as error:
            raise InvalidRequestError(f"cannot read {path.name}: {error}") from None
        self._alphas = [(_compile(key), alpha) for key, alpha in (self._scaling.alpha_pattern or {}).items()]

    def scale(self, module: str, rank: int) -> float:
        """The factor on a module's update. `module` is its name in the model that was trained."""
        alpha = next((alpha for pattern, alpha in self._alphas if pattern.match(module)), self._scaling.lora_alpha)
        return alpha / (math.sqrt(rank) if self._scaling.use_rslora else rank)


def shown(value: object) -> str:
    """Something from an adapter's files, as a short line for an error."""
    text = ascii(value)
    return text if len(text) <= _LONGEST_SHOWN else text[:_LONGEST_SHOWN] + "..."


def _read_object(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise ValueError(f"it is over {_MOST_BYTES} bytes")
        values = json.loads(data)  # Which also takes a byte order mark.
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"cannot read {path.name}: {first_line(error)}") from None
    if not isinstance(values, dict):
        raise InvalidRequestError(f"cannot read {path.name}: it is not a JSON object")
    return values


def _refuse_lacking(values: dict[str, Any]) -> None:
    if values.get("peft_type", "LORA") != "LORA":
        raise InvalidRequestError(f"the adapter's peft_type is {shown(values['peft_type'])}, and only LORA is served")
    for option, value in values.items():
        is_variant = option.startswith("use_") or option.endswith("_config")
        is_lacking = option in _LACKING or (is_variant and option not in _HARMLESS_VARIANTS + _START_OPTIONS)
        if value and (is_lacking or (option == "bias" and value != "none")):
            raise InvalidRequestError(
                f"the adapter sets {shown(option)} to {shown(value)}, which is not supported; "
                "merge it into its base, and serve that"
            )
    start = values.get("init_lora_weights") or False
    if start not in _PLAIN_STARTS:
        raise InvalidRequestError(
            f"the adapter sets 'init_lora_weights' to {shown(start)}, which alters the base's weights; "
            "convert it to plain LoRA, or merge it into its base"
        )


def _compile(key: str) -> re.Pattern[str]:
    """A key matches the end of a name, from a dot. Python's matcher backtracks, so only simple keys are taken."""
    num_repeats, num_branches = (sum(map(key.count, signs)) for signs in ("*+{", "(?"))
    repeats_group = re.search(r"\)[*+{]", key)
    if len(key) > _LONGEST_PATTERN or num_repeats > 3 or num_branches > 4 or repeats_group:
        raise InvalidRequestError(f"the key {shown(key)} of alpha_pattern is too complex; list the modules by name")
    try:
        return re.compile(rf"(?:.*\.)?(?:{key})$")
    except (re.error, OverflowError) as error:
        raise InvalidRequestError(f"the key {shown(key)} of alpha_pattern is no regular expression: {error}") from None
