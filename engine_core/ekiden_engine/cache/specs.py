"""What a layer keeps for each sequence: keys and values for its positions, or a recurrent state."""

from dataclasses import dataclass

from ekiden_engine.cache.layout import BLOCK_SIZE

MAX_TAPS = 4  # Of the convolution in front of a recurrence.
# How many of its latest inputs a state keeps: a prompt's last block, what its convolution reads, and the next token.
LOG_LEN = BLOCK_SIZE + MAX_TAPS
MAX_LAG = LOG_LEN - (MAX_TAPS - 1)  # How many of them its matrix may still have to take in.
MAX_DRAFTS_WITH_STATE = MAX_LAG - 2  # They follow the last token, and a draft model may lag by one more.


@dataclass(frozen=True)
class KvSpec:
    """Keys and values for each position. With a window, those that have left it may be freed."""

    num_heads: int
    dim: int
    window: int | None = None
    latent_dim: int = 0  # With this, no values are kept: they are the first `latent_dim` numbers of each key.

    @property
    def width(self) -> int:
        """How many numbers one head keeps for a position."""
        return self.dim if self.latent_dim else 2 * self.dim


@dataclass(frozen=True)
class StateSpec:
    """A recurrent state, whose size does not depend on the sequence's length. Each head has a page of its own.

    A page holds a float32 matrix, the position at which that matrix stands, and a log of the head's latest inputs.
    The matrix lags behind: it takes in only tokens that are certain, and a step first replays the rest from the log.
    So a rejected draft leaves no trace, and a decode that is run again does not apply its token twice.
    """

    num_heads: int
    key_dim: int
    value_dim: int

    @property
    def log_width(self) -> int:
        """How many numbers a head takes in for a token: a query, a key, a value and two gates."""
        return 2 * self.key_dim + self.value_dim + 2

    @property
    def page_bytes(self) -> int:
        """The size of a page with a log in 16 bits, before a backend pads it."""
        return 4 * (1 + self.key_dim * self.value_dim) + 2 * LOG_LEN * self.log_width


CacheSpec = KvSpec | StateSpec
