"""How long drafts should be, from how often they have been accepted and what steps have cost. It has no clock."""

import heapq
from collections import Counter, defaultdict

_FIRST_ACCEPTANCE = 0.7
_LEARNING_RATE = 0.04
_LEAST_GAIN = 1.03
_PROBE_SHARE = 0.015  # Of the time spent without drafts.
_MOST_CREDIT_S = 5.0


class _Timings:
    """Seconds by number of tokens. A size that has not been seen gets a hopeful estimate, so that it is tried."""

    def __init__(self) -> None:
        self._seconds: dict[int, float] = {}

    def add(self, size: int, seconds: float) -> None:
        old = self._seconds.get(size := _rounded(size), seconds)
        # A slow step was usually interrupted, while a quick one tells the truth.
        self._seconds[size] = old + (0.4 if seconds < old else 0.1) * (min(seconds, 2 * old) - old)

    def per_token_s(self) -> float:
        return min((seconds / size for size, seconds in self._seconds.items()), default=0)

    def estimate(self, size: int) -> float:
        if (size := _rounded(size)) in self._seconds:
            return self._seconds[size]
        below = max((each for each in self._seconds if each < size), default=None)
        return max(self._seconds[below] if below else 0, size * self.per_token_s())


def _rounded(size: int) -> int:
    """To four significant bits."""
    spare = max(0, size.bit_length() - 4)
    return size >> spare << spare


class DraftLengthPolicy:
    def __init__(self, max_draft_len: int) -> None:
        self.steps = _Timings()
        self.draft_steps = _Timings()
        self.acceptance: defaultdict[int, float] = defaultdict(lambda: _FIRST_ACCEPTANCE)
        self._max_draft_len = max_draft_len
        self._credit_s = 0.0

    def learn(self, kind: int, num_accepted: int, was_rejected: bool) -> None:
        for outcome in [1] * num_accepted + [0] * was_rejected:
            self.acceptance[kind] += _LEARNING_RATE * (outcome - self.acceptance[kind])

    def best_lengths(self, num_rows: int, kinds: Counter[int]) -> tuple[dict[int, int], float]:
        """The draft length for each kind that gives the most tokens a second, and the time that it saves on each.

        Lengths grow one token at a time, likeliest first.
        """
        plain_s = self.steps.estimate(num_rows)
        best: tuple[dict[int, int], float] = {}, 0.0
        best_s = plain_s / num_rows / _LEAST_GAIN if plain_s else float("inf")
        lengths, num_tokens, expected = Counter[int](), num_rows, float(num_rows)
        candidates = sorted((-self.acceptance[kind], kind) for kind in kinds)
        while candidates:
            chance, kind = heapq.heappop(candidates)
            lengths[kind] += 1
            num_tokens, expected = num_tokens + kinds[kind], expected - chance * kinds[kind]
            drafting_s = max(lengths.values()) * self.draft_steps.estimate(kinds.total())
            if (token_s := (max(plain_s, self.steps.estimate(num_tokens)) + drafting_s) / expected) < best_s:
                best, best_s = (dict(lengths), max(0, plain_s / num_rows - token_s)), token_s
            if lengths[kind] < self._max_draft_len and chance < -0.1:
                heapq.heappush(candidates, (chance * self.acceptance[kind], kind))
        return best

    def earn(self, seconds: float) -> None:
        self._credit_s = min(_MOST_CREDIT_S, self._credit_s + _PROBE_SHARE * seconds)

    def may_probe(self, num_rows: int, num_unread: int) -> bool:
        """Whether enough time has gone by without drafts to pay for trying one."""
        cost_s = self.draft_steps.estimate(1) + num_unread * self.draft_steps.per_token_s()
        cost_s += max(self.steps.per_token_s(), self.steps.estimate(num_rows + 1) - self.steps.estimate(num_rows))
        if can_pay := self._credit_s >= cost_s:
            self._credit_s -= cost_s
        return can_pay
