"""The scheduler's running totals, under the names that `EngineMetrics` gives them."""

from dataclasses import dataclass, field


@dataclass
class Counters:
    """What the scheduler has done since the start, or the last reset."""

    steps: int = 0
    prefill_tokens: int = 0
    generation_tokens: int = 0
    preemptions: int = 0
    prefix_cache_queries: int = 0
    prefix_cache_hits: int = 0
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    accepted_by_position: dict[int, int] = field(default_factory=dict)

    def count_accepted(self, position: int) -> None:
        """Count a drafted token that the model agreed with. `position` is its index in its draft."""
        self.accepted_tokens += 1
        self.accepted_by_position[position] = self.accepted_by_position.get(position, 0) + 1
