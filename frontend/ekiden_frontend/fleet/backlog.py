"""Bounds the outputs of one request that wait for their reader, and charges them to the server's budget."""

from ekiden_frontend import budget
from ekiden_transport.protocol.messages import SamplingParams

_TOKEN_BYTES = 300  # An output, its list and its token.
_LOGPROB_BYTES = 130
_UNCHARGED_BYTES = 4096
# A request pauses while its reader is this far behind: in tokens and logprobs, or in steps if that is more.
_MAX_UNREAD = 8192
_MAX_STEPS = 32
_MAX_STEPS_IF_TIGHT = 8


class Backlog:
    """The account of one request's unread tokens. `num_covered` of them need no further thought."""

    def __init__(self, sampling: SamplingParams) -> None:
        num_logprobs = 0 if sampling.logprobs is None else 1 + sampling.logprobs
        self._token_bytes = _TOKEN_BYTES + num_logprobs * _LOGPROB_BYTES
        self._max_unread = max(_MAX_UNREAD // max(1, num_logprobs), _MAX_STEPS * sampling.n)
        self._max_unread_if_tight = _MAX_STEPS_IF_TIGHT * sampling.n
        self._account = budget.current_account()
        self._num_uncharged = _UNCHARGED_BYTES // self._token_bytes
        self.num_covered = self._num_uncharged

    def grow(self, num_unread: int) -> bool:
        """Charge for that many tokens, and some to come. Return False if the request must now wait for its reader."""
        is_tight = self._account is not None and self._account.is_tight
        limit = self._max_unread_if_tight if is_tight else self._max_unread
        num_covered = max(num_unread, min(2 * num_unread, limit))
        if self._account is not None:
            self._account.overdraw((num_covered - self.num_covered) * self._token_bytes)
        self.num_covered = num_covered
        return num_unread <= limit

    def clear(self) -> None:
        """The reader has caught up, or has gone."""
        if self.num_covered > self._num_uncharged and self._account is not None:
            self._account.release((self.num_covered - self._num_uncharged) * self._token_bytes)
        self.num_covered = self._num_uncharged
