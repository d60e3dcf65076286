"""Reads the headers in gpt-oss's replies, which say whether a message is a thought, a call or the answer."""

import re
from typing import NamedTuple

from ekiden_frontend.text.markup import CALL, CHANNEL, END, MESSAGE, RETURN, START
from ekiden_frontend.text.reader import Reader, Waiting

BODY_ENDS = END, CALL, RETURN, START, CHANNEL  # The last two, for a model that forgets to end a message.
_RECIPIENT = re.compile(r"\bto=(.*?)(?:\s+json)?\s*(?:<\||$)")


class Header(NamedTuple):
    """What a message is. One with a recipient is a call."""

    is_thought: bool = False
    recipient: str = ""


def read_header(reader: Reader) -> Waiting[Header]:
    """Read the end of the last message, and the next one's header. Text that has no header is the answer."""
    for mark in (END, CALL, RETURN):
        yield from reader.accept(mark)
    if not (yield from reader.sees(START, CHANNEL, "to=functions.")):
        return Header()
    pieces: list[str] = []
    yield from reader.until([MESSAGE], pieces.append)
    if not (yield from reader.accept(MESSAGE)):
        return Header()  # The reply was cut off.
    text = " ".join("".join(pieces).split())
    recipient = _RECIPIENT.search(text)
    return Header(f"{CHANNEL}analysis" in text, recipient[1] if recipient else "")
