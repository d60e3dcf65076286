"""Holds a reply until it is whole: packed into bytes, and charged to the budget as it grows."""

from array import array
from collections.abc import Iterable, Sequence
from typing import overload

import msgspec
from msgspec.structs import replace

from ekiden_frontend import budget
from ekiden_frontend.generation.outputs import Output
from ekiden_frontend.generation.request import PreparedRequest
from ekiden_transport.protocol.messages import SamplingParams, TokenLogprobs

_TOKEN_BYTES = 64  # Its id, offset and text here, and its entry in the journal that failover keeps.
_LOGPROB_BYTES = 64  # For a token's own logprob, and then for each alternative.
_ALTERNATIVE_BYTES = 16
_WHAT = "its whole reply (n * max_tokens, and their logprobs)"

_encoder = msgspec.msgpack.Encoder()
_decoder = msgspec.msgpack.Decoder(TokenLogprobs)


class PackedLogprobs(Sequence[TokenLogprobs]):
    """A growing list of logprobs, in an eighth of the memory of their objects, and with none for the collector."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._bounds = array("q", [0])

    def extend(self, logprobs: Iterable[TokenLogprobs]) -> None:
        for each in logprobs:
            self._data += _encoder.encode(each)
            self._bounds.append(len(self._data))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    @overload
    def __getitem__(self, index: int) -> TokenLogprobs: ...

    @overload
    def __getitem__(self, index: slice) -> "PackedLogprobs": ...

    def __getitem__(self, index: int | slice) -> "TokenLogprobs | PackedLogprobs":
        places = range(len(self))[index]
        if isinstance(places, int):
            return _decoder.decode(self._data[self._bounds[places] : self._bounds[places + 1]])
        assert places.step == 1
        part = PackedLogprobs()
        part._data = self._data  # It is shared, so a slice is not to be extended.
        part._bounds = self._bounds[places.start : max(places.start, places.stop) + 1]
        return part


class CollectedChoice:
    """The pieces of one choice so far."""

    def __init__(self, first: Output) -> None:
        self.prompt_logprobs = first.prompt_logprobs
        self.logprobs = PackedLogprobs()
        self._first = self._last = first
        self._token_ids = array("i")
        self._offsets = array("q")
        self._text = bytearray()

    def add(self, piece: Output) -> None:
        self._last = piece
        self._token_ids.extend(piece.token_ids)
        self._offsets.extend(piece.text_offsets)
        self._text += piece.text.encode()
        self.logprobs.extend(piece.logprobs or ())

    def whole(self) -> Output:
        """The choice as one output. That is several times as large, so make it only when it is to be written."""
        return replace(
            self._first,
            token_ids=self._token_ids.tolist(),
            text=self._text.decode(),
            text_offsets=self._offsets.tolist(),
            logprobs=None if self._first.logprobs is None else self.logprobs,
            finish_reason=self._last.finish_reason,
            stop_reason=self._last.stop_reason,
        )


def charge_for_tokens(num_tokens: int, sampling: SamplingParams) -> None:
    """Charge the current request for holding that many more tokens of its reply."""
    budget.charge(num_tokens * bytes_per_token(sampling), _WHAT)


def check_reply_fits(prepared: PreparedRequest, max_sequence_len: int) -> None:
    """Refuse at once a whole reply that is certain to outgrow the budget.

    Most requests end long before their `max_tokens`, so that counts only if nothing else can end them.
    """
    sampling = prepared.sampling
    may_stop = not sampling.ignore_eos or sampling.stop_token_ids or prepared.text.stop or sampling.grammar
    num_tokens = 0
    for submit in prepared.submits:
        room = max_sequence_len - len(submit.prompt_token_ids)
        length = sampling.min_tokens if may_stop else submit.sampling.max_tokens
        num_tokens += sampling.n * (room if length is None else min(length, room))
    with budget.charged(num_tokens * bytes_per_token(sampling), _WHAT):
        pass


def bytes_per_token(sampling: SamplingParams) -> int:
    """The memory that each token of a reply takes while it is held."""
    if sampling.logprobs is None:
        return _TOKEN_BYTES
    return _TOKEN_BYTES + _LOGPROB_BYTES + sampling.logprobs * _ALTERNATIVE_BYTES
