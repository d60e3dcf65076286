"""The evidence that one request is what kills engines, and did not only happen to be there.

When an engine dies, any request in its last step may be the cause. One that was in two such steps becomes a suspect,
and `trials.py` then runs it apart from the others. If it gets a few tokens further there, it is acquitted. If the
engine dies while it runs alone, nothing else can be to blame, and it earns strikes.
"""

from dataclasses import dataclass, replace
from typing import Self

from ekiden_transport.errors import RequestFailedError

# A request that only waited in the engine counts half: it could have killed it by its grammar, but seldom has.
_POINTS_IF_RUNNING, _POINTS_IF_WAITING, _POINTS_TO_SUSPECT = 2, 1, 4
_STRIKES_TO_FAIL = 3
_FORGET_AFTER_S = 10


class PoisonedRequestError(RequestFailedError):
    """The request kills the engines that run it, so a client must not send it again."""


@dataclass(frozen=True)
class CrashBlame:
    """The evidence against one request. Each event gives a new value.

    `generated_for_s` is the time since its first token on the present engine, or None if it has had none there.
    """

    points: int = 0
    is_suspect: bool = False
    num_failed_trials: int = 0
    num_strikes: int = 0
    # A request is deterministic, so it kills again where it did before, which is just past its journal's end.
    tokens_to_acquit: int = 4

    @property
    def is_guilty(self) -> bool:
        return self.num_strikes >= _STRIKES_TO_FAIL

    def after_loss(self, was_running: bool, generated_for_s: float | None) -> Self:
        """The blame once its engine has died, outside a trial."""
        points = _POINTS_IF_RUNNING if was_running else _POINTS_IF_WAITING
        if generated_for_s is not None and generated_for_s > _FORGET_AFTER_S:
            return type(self)(points)
        points += self.points
        return replace(self, points=points, is_suspect=points >= _POINTS_TO_SUSPECT)

    def after_failed_trial(self, was_alone: bool, generated_for_s: float | None) -> Self:
        """The blame once the engine of its trial has died. A death before any token weighs more."""
        strikes = 0
        if was_alone:
            strikes = 2 if generated_for_s is None else 1
        return replace(self, num_failed_trials=self.num_failed_trials + 1, num_strikes=self.num_strikes + strikes)

    def after_tokens(self, num_tokens: int, generated_for_s: float) -> Self:
        """The blame once a suspect has had this many tokens. A later trial is longer, in case it kills slowly."""
        if num_tokens < self.tokens_to_acquit and generated_for_s <= _FORGET_AFTER_S:
            return self
        return type(self)(self.points, tokens_to_acquit=2 * self.tokens_to_acquit)

    def after_release(self) -> Self:
        """The blame once other suspects have proved to be the cause."""
        return replace(self, is_suspect=False, num_failed_trials=0)
