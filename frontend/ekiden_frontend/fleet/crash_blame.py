"""Tells a request that kills engines from those that only happened to be there."""

from dataclasses import dataclass, replace

from ekiden_transport.errors import RequestFailedError

_LOSSES_TO_SUSPECT = 2
_STRIKES_TO_FAIL = 3
_TOKENS_TO_CLEAR = 8
_FORGET_AFTER_S = 10


class PoisonedRequestError(RequestFailedError):
    """Sending it again would stop more engines."""


@dataclass(frozen=True)
class CrashBlame:
    """A suspect runs on an engine of its own until it has got past the place of the last death."""

    num_losses: int = 0
    num_strikes: int = 0
    is_suspect: bool = False

    @property
    def is_guilty(self) -> bool:
        return self.num_strikes >= _STRIKES_TO_FAIL

    def after_tokens(self, num_tokens: int) -> "CrashBlame":
        return replace(self, is_suspect=False) if num_tokens >= _TOKENS_TO_CLEAR else self

    def after_loss(self, was_alone: bool, generated_for_s: float | None) -> "CrashBlame":
        """`generated_for_s` is None if it had no token from that engine, which weighs more."""
        if generated_for_s is not None and generated_for_s > _FORGET_AFTER_S:
            return CrashBlame(num_losses=1)
        strikes = 0
        if was_alone and self.num_losses >= _LOSSES_TO_SUSPECT:
            strikes = 2 if generated_for_s is None else 1
        return CrashBlame(self.num_losses + 1, self.num_strikes + strikes, self.num_losses + 1 >= _LOSSES_TO_SUSPECT)
