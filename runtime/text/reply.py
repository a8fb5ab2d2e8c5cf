"""Telling a reply's reasoning, content and tool calls apart as it arrives."""

import re
import secrets
from contextlib import suppress
from dataclasses import dataclass, field

from ..results import ToolCall
from .call_syntax import Call, checked_call
from .families import CHANNEL, END, GPT_OSS, MESSAGE, START, UNKNOWN, Family
from .scanner import Reading, Scanner
from .tools import ToolUse


@dataclass(frozen=True)
class ReplyFormat:
    """What to expect after one prompt. The default is plain text."""

    family: Family = UNKNOWN
    tools: ToolUse = field(default_factory=ToolUse)
    may_reason: bool = False
    # The prompt has opened the reasoning.
    in_reasoning: bool = False
    # What the model writes between its reasoning and its answer.
    gap: str = ""
    # The answer is held to a grammar, so a marker inside it is only text.
    constrained: bool = False


@dataclass
class Parts:
    """A reply, or what a piece of text adds to it."""

    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """A call comes whole, once it has ended. One that is unreadable or not allowed is content."""

    def __init__(self, format: ReplyFormat) -> None:
        self._format, self._family = format, format.family
        self._tools = {tool.name: tool for tool in format.tools.allowed}
        self._scanner, self._parts = Scanner(), Parts()
        in_channels = format.family is GPT_OSS and format.may_reason
        self._reading = self._read_channels() if in_channels else self._read_tags()

    def feed(self, text: str, last: bool = False) -> Parts:
        """Take more text. What may yet turn out to be a marker is held back until the `last`."""
        self._scanner.unread += text
        self._scanner.ended = last
        next(self._reading, None)
        parts, self._parts = self._parts, Parts()
        return parts

    def _read_tags(self) -> Reading[None]:
        scanner, format = self._scanner, self._format
        opening, closing = self._family.think
        if format.in_reasoning or (format.may_reason and (yield from scanner.skip(opening))):
            yield from scanner.skip_space()
            yield from scanner.until(closing, self._add_reasoning, trim=True)
            if not format.constrained:
                yield from scanner.skip_space()
            elif format.gap:
                yield from scanner.until(format.gap, self._add_content)
        opening = self._family.call[0]
        if self._tools and not opening:
            yield from self._read_bare_calls()
        elif self._tools and (not format.constrained or (yield from scanner.peek(opening))):
            while (yield from scanner.until(opening, self._add_content, trim=True)):
                yield from self._read_tagged_call()
        yield from scanner.rest(self._add_content)

    def _read_bare_calls(self) -> Reading[None]:
        if (yield from self._scanner.peek("{")):
            text: list[str] = []
            yield from self._scanner.rest(text.append)
            if (calls := self._calls_in("".join(text))) and self._allows(calls):
                self._add_calls(calls)
            else:
                self._add_content("".join(text))

    def _read_tagged_call(self) -> Reading[None]:
        opening, closing = self._family.call
        text: list[str] = []
        while True:
            closed = yield from self._scanner.until(closing, text.append)
            if calls := self._calls_in("".join(text)):
                if not self._allows(calls):
                    return self._add_content(opening + "".join(text) + closing * closed)
                self._add_calls(calls)
                return (yield from self._scanner.skip_space())
            if not closed:
                # What follows the marker may still hold a call.
                self._scanner.unread = "".join(text)
                return self._add_content(opening)
            # It may have stood inside an argument.
            text.append(closing)

    def _read_channels(self) -> Reading[None]:
        scanner = self._scanner
        text: list[str] = []
        while (yield from scanner.until(MESSAGE, text.append)):
            header, text = "".join(text), []
            recipient = re.search(r"to=(?:functions\.)?([^\s<]+)", header)
            if f"{CHANNEL}analysis" in header and not recipient:
                yield from scanner.until(END, self._add_reasoning)
                continue
            emit = text.append if recipient else self._add_content
            yield from scanner.rest(emit) if self._format.constrained else scanner.until(END, emit)
            if recipient:
                calls = []
                with suppress(ValueError, RecursionError):
                    calls.append(checked_call(recipient[1], "".join(text)))
                if calls and self._allows(calls):
                    self._add_calls(calls)
                else:
                    self._add_content("".join(text))
                text = []
        # A header that was cut off, unless the model wrote none at all.
        if not re.match(rf"{re.escape(START)}|{re.escape(CHANNEL)}| to=", rest := "".join(text)):
            self._add_content(rest)

    def _calls_in(self, text: str) -> list[Call]:
        try:
            return self._family.read_calls(text, self._tools)
        except (ValueError, RecursionError):
            return []

    def _allows(self, calls: list[Call]) -> bool:
        """The caller would run whatever comes back as a call."""
        return all(name in self._tools for name, _ in calls)

    def _add_reasoning(self, text: str) -> None:
        self._parts.reasoning += text

    def _add_content(self, text: str) -> None:
        self._parts.content += text

    def _add_calls(self, calls: list[Call]) -> None:
        self._parts.tool_calls += [ToolCall(f"call_{secrets.token_hex(12)}", *c) for c in calls]
