"""How long drafts should be, from how often they have been accepted and what steps have cost. It has no clock."""

import heapq
from collections import Counter, defaultdict
from typing import NamedTuple

_FIRST_ACCEPTANCE = 0.7
_LEARNING_RATE = 0.04
_LEAST_GAIN = 1.03
_LEAST_CHANCE = 0.1  # No token is drafted after one that is less likely than this to be accepted.
_PROBE_SHARE = 0.015  # Of the time spent without drafts.
_MOST_PROBE_TIME_S = 5.0


class _Timings:
    """How long a step takes, by its number of tokens."""

    def __init__(self) -> None:
        self._seconds: dict[int, float] = {}

    def add(self, size: int, seconds: float) -> None:
        """Learn from a step of `size` tokens."""
        size = _rounded(size)
        old = self._seconds.get(size, seconds)
        rate = 0.4 if seconds < old else 0.1  # A slow step was usually interrupted, while a quick one tells the truth.
        self._seconds[size] = old + rate * (min(seconds, 2 * old) - old)

    def per_token_s(self) -> float:
        """The least that a token has cost, at any size."""
        return min((seconds / size for size, seconds in self._seconds.items()), default=0)

    def estimate(self, size: int) -> float:
        """The seconds that a step will take. A size not yet seen gets a hopeful guess, so that it is tried."""
        size = _rounded(size)
        if size in self._seconds:
            return self._seconds[size]
        below = max((each for each in self._seconds if each < size), default=None)
        return max(self._seconds[below] if below else 0, size * self.per_token_s())


def _rounded(size: int) -> int:
    """Round down to four significant bits, so that similar sizes share a timing."""
    spare = max(0, size.bit_length() - 4)
    return size >> spare << spare


class DraftLengths(NamedTuple):
    """The policy's choice for one step."""

    by_kind: dict[int, int]  # A kind that is not worth drafting is left out.
    saved_s: float  # On each token, against a step with no drafts.


class DraftLengthPolicy:
    """Chooses the draft lengths that give the most tokens a second.

    While no draft seems worth its cost, a small share of the time is set aside for probes: single drafts, from which
    it can learn that this has changed.
    """

    def __init__(self, max_draft_len: int) -> None:
        self.steps = _Timings()
        self.draft_steps = _Timings()
        self.acceptance: defaultdict[int, float] = defaultdict(lambda: _FIRST_ACCEPTANCE)
        self._max_draft_len = max_draft_len
        self._probe_time_s = 0.0

    def learn(self, kind: int, num_accepted: int, was_rejected: bool) -> None:
        """Learn from one draft: how many of its tokens were accepted, and whether one was then rejected."""
        for outcome in [1] * num_accepted + [0] * was_rejected:
            self.acceptance[kind] += _LEARNING_RATE * (outcome - self.acceptance[kind])

    def best_lengths(self, num_rows: int, kinds: Counter[int]) -> DraftLengths:
        """The best lengths for a step of `num_rows` tokens, which has this many sequences with each kind of draft.

        Lengths grow one token at a time, likeliest first.
        """
        plain_step_s = self.steps.estimate(num_rows)
        plain_token_s = plain_step_s / num_rows
        best = DraftLengths({}, 0.0)
        best_token_s = plain_token_s / _LEAST_GAIN if plain_step_s else float("inf")
        lengths = Counter[int]()
        num_computed = num_rows
        num_expected = float(num_rows)
        # A heap of each kind's next token, by the chance that it is accepted. That is negated, to come out first.
        candidates = sorted((-self.acceptance[kind], kind) for kind in kinds)
        while candidates:
            negated_chance, kind = heapq.heappop(candidates)
            chance = -negated_chance
            lengths[kind] += 1
            num_computed += kinds[kind]
            num_expected += chance * kinds[kind]
            drafting_s = max(lengths.values()) * self.draft_steps.estimate(kinds.total())
            token_s = (max(plain_step_s, self.steps.estimate(num_computed)) + drafting_s) / num_expected
            if token_s < best_token_s:
                best = DraftLengths(dict(lengths), max(0, plain_token_s - token_s))
                best_token_s = token_s
            if lengths[kind] < self._max_draft_len and chance > _LEAST_CHANCE:
                heapq.heappush(candidates, (-chance * self.acceptance[kind], kind))
        return best

    def add_probe_time(self, seconds: float) -> None:
        """Set aside the probes' share of a step that had no drafts."""
        self._probe_time_s = min(_MOST_PROBE_TIME_S, self._probe_time_s + _PROBE_SHARE * seconds)

    def may_probe(self, num_rows: int, num_unread: int) -> bool:
        """Whether enough time has been set aside for a probe. If so, that time is taken."""
        cost_s = self.draft_steps.estimate(1) + num_unread * self.draft_steps.per_token_s()
        cost_s += max(self.steps.per_token_s(), self.steps.estimate(num_rows + 1) - self.steps.estimate(num_rows))
        if self._probe_time_s < cost_s:
            return False
        self._probe_time_s -= cost_s
        return True
