"""The tokens that one request has used so far, and when they came."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class ChoiceUsage:
    """One choice, from its first output on. Times are since the epoch."""

    first_s: float
    last_s: float
    num_tokens: int = 0


@dataclass(slots=True)
class Usage:
    """What a reply reports under `usage`. `RequestMeter` keeps it up to date."""

    arrived_s: float
    num_prompt_tokens: int
    unfinished: set[int]  # The indexes of the choices that have not ended.
    num_cached_tokens: int = 0
    num_output_tokens: int = 0
    choices: dict[int, ChoiceUsage] = field(default_factory=dict)

    @property
    def num_total_tokens(self) -> int:
        return self.num_prompt_tokens + self.num_output_tokens
