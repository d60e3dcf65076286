"""Reads the keys of a GGUF model's architecture, checks their values, and refuses any that nothing has read."""

import reprlib
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from ekiden_engine.checkpoint.gguf.header import damaged
from ekiden_engine.checkpoint.gguf.model import GgufModel
from ekiden_transport.errors import StartupError

MAX_SIZE = 1 << 24
Size = Annotated[int, Meta(gt=0, le=MAX_SIZE)]
Count = Annotated[int, Meta(ge=0, le=MAX_SIZE)]
Positive = Annotated[float, Meta(gt=0, le=1e30)]
NonNegative = Annotated[float, Meta(ge=0, le=1e30)]
Settings = dict[str, Any]  # The contents of a config.json.

_MAX_BLOCKS = 1024
_REQUIRED = object()

# A key that nothing reads could change the result, so it is refused. But these never do...
_HARMLESS_KEYS = (
    "vocab_size",
    "attention.layer_norm_epsilon",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "expert_shared_feed_forward_length",  # Where shared experts are not supported, their tensors are refused.
    "vision.",
    "mm.",
)
# ...and these do not with these values.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "attention.sliding_window": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.clamp_kqv": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "expert_shared_count": (0,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_gating_func": (1,),  # Softmax.
    "expert_weights_scale": (0, 1),
    "pooling_type": (0,),
    "rope.scaling.type": ("none", "linear"),
    "rope.scaling.factor": (0, 1),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1,),
    "tensor_data_layout": ("reference",),
}


class Keys:
    """The metadata of one architecture, without its prefix. Each key is taken once, so what is left is not known.

    A file's blocks are the model's layers, and then any that predict further tokens (MTP), which are not used.
    """

    def __init__(self, model: GgufModel, architecture: str) -> None:
        self.model = model
        self._prefix = f"{architecture}."
        own = (key for key in model.metadata if key.startswith(self._prefix))
        self._left = {key.removeprefix(self._prefix): model.metadata[key] for key in own}
        self.num_blocks: int = self.take("block_count", Annotated[int, Meta(gt=0, le=_MAX_BLOCKS)])
        num_unused: int = self.take("nextn_predict_layers", Annotated[int, Meta(ge=0, lt=self.num_blocks)], 0)
        self.num_layers = self.num_blocks - num_unused

    def peek(self, key: str) -> Any:
        return self._left.get(key)

    def take(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        """The key's value, which must be of type `kind`."""
        if key not in self._left:
            if default is _REQUIRED:
                raise damaged(self.model.name, f"it has no key {self._prefix}{key}")
            return default
        try:
            value = msgspec.convert(self._left[key], kind)
        except msgspec.ValidationError:
            raise self.refusal(key) from None
        del self._left[key]
        return value

    def take_by_layer(self, key: str, kind: Any) -> list[Any]:
        """A value for each layer, from a key that has one for each block, or one for them all."""
        if not isinstance(self.peek(key), list):
            return [self.take(key, kind)] * self.num_layers
        one_for_each = Meta(min_length=self.num_layers, max_length=self.num_blocks)
        values: list[Any] = self.take(key, Annotated[list[kind], one_for_each])
        return values[: self.num_layers]

    def the_same(self, key: str, values: list[Any], default: Any = None) -> Any:
        """The value that some layers have for `key`. A config.json cannot say that they differ, so that is refused."""
        if len(set(values)) > 1:
            raise self.refusal(key)
        return values[0] if values else default

    def take_if(self, key: str, value: Any) -> bool:
        """Take the key only if it has this value."""
        if self._left.get(key) != value:
            return False
        del self._left[key]
        return True

    def ignore(self, *prefixes: str) -> None:
        """Take all keys that start with one of these."""
        self._left = {key: value for key, value in self._left.items() if not key.startswith(prefixes)}

    def refusal(self, key: str) -> StartupError:
        return unsupported_key(self.model, self._prefix + key)

    def refuse_the_rest(self) -> None:
        for key, value in self._left.items():
            if not key.startswith(_HARMLESS_KEYS) and value not in _NEUTRAL_VALUES.get(key, ()):
                raise self.refusal(key)


def unsupported_key(model: GgufModel, key: str) -> StartupError:
    return StartupError(f"unsupported GGUF key: {key} = {reprlib.repr(model.metadata.get(key))}; choose another model")


def as_written(value: float) -> float:
    """The short decimal that a float32 was rounded from: 0.6, not 0.60000002."""
    return float(f"{value:.6g}")
