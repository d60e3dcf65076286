"""Tells a request that kills engines from those that only happened to be there.

When an engine dies, any of its requests may be the cause. One that has been on two engines as they died becomes a
suspect, and is next run on an engine of its own. If that engine dies too, nothing else can be to blame, and the request
earns strikes. If it gets a few tokens further instead, it is cleared and joins the others again.
"""

from dataclasses import dataclass, replace

from ekiden_transport.errors import RequestFailedError

_LOSSES_TO_SUSPECT = 2
_STRIKES_TO_FAIL = 3
_TOKENS_TO_CLEAR = 8
_FORGET_AFTER_S = 10


class PoisonedRequestError(RequestFailedError):
    """The request kills the engines that run it, so a client must not send it again."""


@dataclass(frozen=True)
class CrashBlame:
    """The evidence against one request. Each event gives a new value."""

    num_losses: int = 0
    num_strikes: int = 0
    is_suspect: bool = False

    @property
    def is_guilty(self) -> bool:
        return self.num_strikes >= _STRIKES_TO_FAIL

    def after_tokens(self, num_tokens: int) -> "CrashBlame":
        """The blame once the request has had this many tokens from its present engine."""
        return replace(self, is_suspect=False) if num_tokens >= _TOKENS_TO_CLEAR else self

    def after_loss(self, was_alone: bool, generated_for_s: float | None) -> "CrashBlame":
        """The blame once its engine has died. `generated_for_s` is None if it had no token there, which weighs more."""
        if generated_for_s is not None and generated_for_s > _FORGET_AFTER_S:
            return CrashBlame(num_losses=1)
        strikes = 0
        if was_alone and self.num_losses >= _LOSSES_TO_SUSPECT:
            strikes = 2 if generated_for_s is None else 1
        num_losses = self.num_losses + 1
        return CrashBlame(num_losses, self.num_strikes + strikes, is_suspect=num_losses >= _LOSSES_TO_SUSPECT)
