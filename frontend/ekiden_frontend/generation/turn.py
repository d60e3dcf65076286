"""One choice of a chat reply, as blocks of reasoning, content and tool calls. Each API has its own names for them."""

import bisect
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ekiden_frontend.generation.outputs import Output
from ekiden_frontend.generation.tools import new_call_id
from ekiden_frontend.text.reply_parser import ReplyLayout, ReplyParser, join_parts


@dataclass
class Block:
    kind: Literal["reasoning", "content", "call"]
    index: int
    name: str = ""  # These two are a call's.
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)


class Change(NamedTuple):
    action: Literal["open", "extend", "close"]
    block: Block
    text: str = ""


class Turn:
    def __init__(self, layout: ReplyLayout) -> None:
        self.blocks: list[Block] = []
        self.calls: list[Block] = []
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        self._layout = layout
        self._parser = ReplyParser(layout)
        self._offsets: list[int] = []

    @property
    def num_reasoning_tokens(self) -> int:
        return bisect.bisect_left(self._offsets, self._parser.num_thought_chars)

    def text_of(self, kind: str) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    def add(self, output: Output) -> list[Change]:
        changes: list[Change] = []
        self._offsets += output.text_offsets
        for kind, text in join_parts(self._parser.push(output.text, is_last=output.finish_reason is not None)):
            if kind == "call":
                assert self._layout.tool_format is not None
                self.calls.append(Block(kind, len(self.blocks), text, new_call_id(self._layout.tool_format)))
                changes += self._open(self.calls[-1])
                continue
            if kind != "arguments" and (not self.blocks or self.blocks[-1].kind != kind):
                changes += self._open(Block(kind, len(self.blocks)))
            self.blocks[-1].pieces.append(text)
            changes.append(Change("extend", self.blocks[-1], text))
        if output.finish_reason is not None:
            has_called = self.calls and output.finish_reason == "stop" and not isinstance(output.stop_reason, str)
            self.finish_reason = "tool_calls" if has_called else output.finish_reason
            self.stop_reason = output.stop_reason
            changes += [] if self.blocks else self._open(Block("content", 0))
            changes.append(Change("close", self.blocks[-1]))
        return changes

    def _open(self, block: Block) -> list[Change]:
        changes = [*(Change("close", last) for last in self.blocks[-1:]), Change("open", block)]
        self.blocks.append(block)
        return changes
