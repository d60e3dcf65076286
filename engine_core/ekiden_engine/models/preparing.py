"""What every model's loader does to a weight before the backend packs it."""

from ekiden_engine.backends.ops import Ops
from ekiden_engine.weight import Weight


def as_served(weight: Weight, ops: Ops, int8: bool) -> Weight:
    """The weight as it is stored, or under `--quantization int8`, rounded on the backend's device."""
    return weight.rearrange(lambda tensor: tensor.to(ops.device)).round_to_int8() if int8 else weight
