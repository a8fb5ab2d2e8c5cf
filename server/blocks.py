"""A reply as a run of blocks, which is how the Responses and Messages APIs give it."""

import json
from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from ..runtime.results import Chunk, Result, ToolCall
from .exchange import B, Exchange, new_id
from .generation import Generation

Kind = Literal["reasoning", "text", "call"]
_ID_PREFIXES = {"reasoning": "rs_", "text": "msg_", "call": "fc_"}


@dataclass
class Block:
    """The text of a call is its arguments as JSON."""

    id: str
    index: int
    kind: Kind
    call: ToolCall | None
    text: str = ""
    # The answer reached its limit inside it.
    cut_off: bool = False


class Blocks(Exchange[B]):
    """A subclass says how a block starts, grows and stops."""

    @abstractmethod
    def _start(self, block: Block) -> str: ...

    @abstractmethod
    def _delta(self, block: Block, text: str) -> str: ...

    @abstractmethod
    def _stop(self, block: Block) -> str: ...

    @cached_property
    def blocks(self) -> list[Block]:
        """Those that have been streamed, or else all of the result's."""
        if self.body.stream:
            return []
        blocks = [
            Block(new_id(_ID_PREFIXES[kind]), index, kind, call, text)
            for index, (kind, text, call) in enumerate(_pieces(self.results[0]))
        ]
        _mark_the_end(blocks, self.results[0])
        return blocks

    def events(self, generation: Generation, chunk: Chunk) -> str:
        events, blocks = "", self.blocks
        for kind, text, call in _pieces(chunk):
            if call or not blocks or blocks[-1].kind != kind:
                events += self._stop(blocks[-1]) if blocks else ""
                blocks.append(Block(new_id(_ID_PREFIXES[kind]), len(blocks), kind, call))
                events += self._start(blocks[-1])
            blocks[-1].text += text
            events += self._delta(blocks[-1], text)
        if chunk.result and blocks:
            _mark_the_end(blocks, chunk.result)
            events += self._stop(blocks[-1])
        return events


def _mark_the_end(blocks: list[Block], result: Result) -> None:
    # A call comes whole or not at all.
    if blocks and not blocks[-1].call:
        blocks[-1].cut_off = result.finish_reason != "stop"


def _pieces(parts: Chunk | Result) -> list[tuple[Kind, str, ToolCall | None]]:
    pieces: list[tuple[Kind, str, ToolCall | None]] = [
        ("reasoning", parts.reasoning, None),
        ("text", parts.content, None),
    ]
    pieces += [("call", json.dumps(c.arguments, ensure_ascii=False), c) for c in parts.tool_calls]
    return [piece for piece in pieces if piece[1]]
