"""What `ekiden router` may send to open a request: the messages of `fleet/remote/wire.py`, with bounds on their fields.

msgspec checks a list's length before it decodes the items, so a body past a bound costs next to nothing.
"""

from typing import Annotated

from msgspec import Meta

from ekiden_frontend.fleet.remote import wire
from ekiden_frontend.generation.bounds import CacheSalt, List, LogitBias, Name, Ticket, TokenIds
from ekiden_transport.protocol import messages, validation

_Bytes = Annotated[bytes, Meta(max_length=validation.MAX_IMAGE_SOURCE_BYTES)]
_BadWord = Annotated[tuple[int, ...], Meta(max_length=validation.MAX_BAD_WORD_TOKENS)]


class SamplingParams(messages.SamplingParams, frozen=True):
    """How to choose tokens and when to stop."""

    logit_bias: LogitBias = {}  # noqa: RUF012
    allowed_token_ids: Annotated[tuple[int, ...], Meta(max_length=validation.MAX_LISTED_TOKEN_IDS)] | None = None
    stop_token_ids: Annotated[tuple[int, ...], Meta(max_length=validation.MAX_STOP_TOKEN_IDS)] = ()
    bad_words_token_ids: Annotated[tuple[_BadWord, ...], Meta(max_length=validation.MAX_BAD_WORD_SPELLINGS)] = ()
    grammar: Annotated[str, Meta(max_length=validation.MAX_COMPOSED_GRAMMAR_CHARS)] | None = None


class Submit(messages.Submit, frozen=True):
    """Start a request."""

    request_id: Name
    prompt_token_ids: TokenIds
    sampling: SamplingParams = SamplingParams()
    cache_salt: CacheSalt | None = None
    kv_ticket: Ticket | None = None
    adapter: Name | None = None
    weights: Name | None = None
    output_token_ids: TokenIds = []  # noqa: RUF012
    images: Annotated[list[messages.Image], Meta(max_length=0)] = []  # noqa: RUF012 (pictures come as files)


class PrepRecv(messages.PrepRecv, frozen=True):
    """Open a request, and reserve room for its KV."""

    request: Submit


class RemoteSend(messages.RemoteSend, frozen=True):
    """Compute a request's KV for another engine."""

    request: Submit
    ticket: Ticket


class ImageFile(wire.ImageFile, frozen=True):
    """A picture as its user sent it."""

    data: _Bytes


class OpenBody(wire.OpenBody, frozen=True):
    """A message that opens a request, with its pictures."""

    message: Submit | PrepRecv | RemoteSend
    image_files: List[ImageFile] = []  # type: ignore[assignment]  # noqa: RUF012
