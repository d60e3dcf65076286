"""What a model needs to know of tensor parallelism: its share of each weight, and how to add up the ranks' results."""

from torch import Tensor

from ekiden_engine.rounding import ceil_div, round_up

_WIDTH_UNIT = 32


class Ranks:
    """One rank's place among those that share a model.

    This base class is a rank on its own, which has all of each weight and nothing to exchange.
    """

    rank = 0
    size = 1

    def sum(self, x: Tensor) -> Tensor:
        """Each rank gets the sum of every rank's `x`, added in rank order."""
        return x

    def gather(self, x: Tensor) -> list[Tensor]:
        """Each rank gets every rank's `x`, in rank order, as parts for `Ops.concat`."""
        return [x]

    def collect(self, x: Tensor) -> list[Tensor]:
        """`gather`, but the other ranks than the first may get nothing."""
        return self.gather(x)

    def share(self, count: int, unit: int = 1) -> slice:
        """This rank's part of `count` units. With fewer units than ranks, neighbouring ranks have the same one."""
        first = self.rank * count // self.size
        return slice(first * unit, max(first + 1, (self.rank + 1) * count // self.size) * unit)

    def share_of_width(self, width: int) -> slice:
        """This rank's part of an MLP's width. Parts may differ, so that none cuts a group of quantized inputs."""
        unit = _WIDTH_UNIT if width % _WIDTH_UNIT == 0 and width >= _WIDTH_UNIT * self.size else 1
        return self.share(width // unit, unit)

    def vocabulary_shares(self, vocab_size: int) -> list[slice]:
        """Each rank's tokens. An exchange needs parts of one size, so the last may overlap those before them."""
        width = min(vocab_size, round_up(ceil_div(vocab_size, self.size), _WIDTH_UNIT))
        starts = [min(rank * width, vocab_size - width) for rank in range(self.size)]
        return [slice(start, start + width) for start in starts]
