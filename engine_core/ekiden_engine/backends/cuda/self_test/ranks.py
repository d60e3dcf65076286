"""The check of the kernel that adds up the ranks' terms."""

from torch import Tensor

from ekiden_engine.backends.cuda.self_test.trial import REFERENCE, Trial

_LENGTH = 1040  # More than one program takes.


def check_add_parts(trial: Trial, like: Tensor, _total: Tensor) -> None:
    """Plain sums in one order leave no room for rounding, so it must give torch's very bits."""
    parts = trial.random(len(like), _LENGTH, dtype=like.dtype)
    expected = parts.new_empty(_LENGTH)
    REFERENCE.add_parts(parts, expected)

    def add() -> Tensor:
        total = trial.ops.gpu.empty(_LENGTH, dtype=like.dtype)
        trial.ops.add_parts(trial.to_gpu(parts), total)
        return total

    with trial.trying("add_parts"):
        trial.expect_close(trial.to_host(trial.repeat(add))[None], expected[None], steps=0)
