"""Telling a reply's reasoning, content and tool calls apart as it arrives."""

import secrets
from dataclasses import dataclass, field

from ..results import ToolCall
from .call_values import typed
from .detokenizer import possible_start
from .messages import json_object
from .reply_format import ReplyFormat
from .syntax import CONTENT, REASONING, TOOL_NAME, Parsed, Parser, Span

# A parser reads the whole reply again each time. So once it has read this many characters for each
# that there is, it waits for more text, and the time stays linear.
_MOST_READINGS = 64


@dataclass
class Parts:
    """A reply, or what a piece of text adds to it."""

    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class ReplyReader:
    """Calls come whole, at the end. One that is unreadable or not allowed is content.

    Between two delimiters, text goes to the part that it continues, and no parser is asked.
    """

    def __init__(self, format: ReplyFormat) -> None:
        self._format, thinking, calls = format, format.thinking, format.calls
        # Each is the fallback for a text that the one before it cannot read.
        self._parsers = [calls.parser] if calls else []
        self._splits = thinking.assumed or (calls.by_convention if calls else format.constrained)
        if format.parser and not format.constrained and not (calls and calls.by_convention):
            self._parsers.append(format.parser)
        self._text, self._done = format.prefill, len(format.prefill)
        # The part that the latest text belongs to, and what would end it.
        self._open: str | None = None
        self._delimiters: list[str] = []
        self._in_call = False
        self._read = 0
        self._parts = Parts()
        self._blanks = {REASONING: "", CONTENT: ""}
        self._begun: set[str] = set()

    def feed(self, text: str) -> None:
        """Take more of the marked text. What may yet be a delimiter is held back."""
        self._text += text
        if self._in_call or not text:
            return
        waiting = self._text[self._done :]
        if self._open and not any(delimiter in waiting for delimiter in self._delimiters):
            self._deliver(self._open, self._done + possible_start(waiting, self._delimiters))
            return
        self._open = None
        if self._read <= _MOST_READINGS * len(self._text):
            self._read += len(self._text)
            self._follow(self._parse(self._text, complete=False))

    def finish(self) -> None:
        """No more text will come."""
        if not (self._open and self._done == len(self._text)):
            parsed = self._parse(self._text, complete=True)
            self._deliver_spans(parsed.spans)
            if self._add_calls(parsed):
                return
            self._deliver_without_calls(parsed)
        self._parts.content += self._blanks[CONTENT]

    def take(self) -> Parts:
        """What has been added since the last time."""
        parts, self._parts = self._parts, Parts()
        return parts

    def is_content(self, text: str) -> bool:
        """Whether `text` would be part of the content, if it came next."""
        if self._in_call or self._open == REASONING:
            return False
        whole = self._text + text
        if self._open == CONTENT or (whole.isspace() and not self._format.thinking.opened):
            return True
        spans = self._parse(whole, complete=True).spans
        return any(s.tag == CONTENT and s.end > max(s.start, len(self._text)) for s in spans)

    def _parse(self, text: str, complete: bool) -> Parsed:
        spans, start = self._split(text, complete) if self._splits else ([], 0)
        if start is None:
            return Parsed(spans, [])
        parsed = None
        for parser in self._parsers.copy():
            parsed = parser.parse(text[start:], complete)
            if parsed and not self._quotes_call(text[start:], parsed):
                break
            parsed = None
            if text is self._text:
                self._parsers.remove(parser)
        parsed = parsed or Parsed([Span(CONTENT, 0, len(text) - start)], [])
        spans += [Span(tag, start + first, start + last) for tag, first, last in parsed.spans]
        return Parsed(spans, parsed.calls)

    def _quotes_call(self, text: str, parsed: Parsed) -> bool:
        name = next((span.start for span in parsed.spans if span.tag == TOOL_NAME), None)
        if name is None:
            return False
        parts = [span for span in parsed.spans if span.tag != TOOL_NAME and span.end <= name]
        start = text[max((span.end for span in parts), default=0) : name]
        before = "".join(text[span.start : span.end] for span in parts if span.tag == CONTENT)
        blanks = start[: len(start) - len(start.lstrip())]
        if not before and parts:
            start = start.lstrip().removeprefix(self._format.thinking.end)
        return not self._format.may_begin_call(before + blanks, start)

    def _split(self, text: str, complete: bool) -> tuple[list[Span], int | None]:
        """Reasoning that no parser knows of, and where the rest starts if that has come."""
        thinking, exact = self._format.thinking, self._format.constrained
        opening, head = (thinking.opening or "").strip(), text.lstrip()
        if thinking.opening is None or not head.startswith(opening):
            if thinking.opening and opening.startswith(head) and not complete:
                return [], None
            start = len(thinking.lead) if exact else 0
            return [], start if start <= len(text) else None
        begin = len(text) - len(head) + len(opening)
        if (end := text.find(thinking.end, begin)) < 0:
            end = len(text) if complete else max(possible_start(text, thinking.ends[:1]), begin)
            return [Span(REASONING, begin, end)], None
        start = end + len(thinking.end)
        start += (
            len(thinking.after_end) if exact else len(text[start:]) - len(text[start:].lstrip())
        )
        return [Span(REASONING, begin, end)], start if start < len(text) else None

    def _follow(self, parsed: Parsed) -> None:
        self._deliver_spans(parsed.spans)
        self._in_call = any(span.tag == TOOL_NAME for span in parsed.spans)
        last = next((span for span in reversed(parsed.spans) if span.end > span.start), None)
        if last and not self._in_call and last.end == len(self._text):
            self._open = last.tag
            parser: Parser | None = self._parsers[0] if self._parsers else None
            self._delimiters = parser.delimiters if parser else []
            if self._splits and last.tag == REASONING:
                self._delimiters = [self._format.thinking.end]

    def _deliver_spans(self, spans: list[Span]) -> None:
        for tag, start, end in spans:
            if tag == TOOL_NAME or end <= max(start, self._done):
                continue
            # A parser skips the blanks where reasoning could have opened, and they are the model's.
            if not (
                tag == CONTENT and self._text[self._done : start].isspace() and not self._begun
            ):
                self._done = max(self._done, start)
            self._deliver(tag, end)

    def _deliver(self, tag: str, end: int) -> None:
        """Blanks wait for more text, since those before a call or the answer belong to no part."""
        new = self._format.markers.unmasked(self._text[self._done : end])
        text, self._done = self._blanks[tag] + new, max(self._done, end)
        if tag == REASONING and tag not in self._begun:
            text = text.lstrip()
        kept = text.rstrip() if tag == REASONING or self._format.calls else text
        self._blanks[tag] = text[len(kept) :]
        if kept:
            self._begun.add(tag)
            setattr(self._parts, tag, getattr(self._parts, tag) + kept)

    def _deliver_without_calls(self, parsed: Parsed) -> None:
        # The parser of calls may have held back text that turned out to be none, such as `{`.
        if self._format.calls and len(self._parsers) > 1:
            del self._parsers[0]
            self._deliver_spans(self._parse(self._text, complete=True).spans)
        if names := [span.start for span in parsed.spans if span.tag == TOOL_NAME]:
            self._deliver_unread_call(0, names[0])
        else:
            self._deliver_rest()

    def _deliver_rest(self) -> None:
        """What no parser gave to a part, such as the text after a stray marker, but no header."""
        format, thinking = self._format, self._format.thinking
        rest = self._text[self._done :]
        if not self._begun and not format.markers.pattern.search(rest):
            self._deliver(REASONING if thinking.opened else CONTENT, len(self._text))
            return
        syntax = [*(format.parser.literals if format.parser else ()), thinking.closing, "\n"]
        if CONTENT in self._begun and not self._parsers:
            syntax = []
        syntax = sorted({*filter(None, syntax), *thinking.ends}, key=len, reverse=True)
        at = self._done
        while known := next((text for text in syntax if self._text.startswith(text, at)), None):
            at += len(known)
        rest = self._text[at:]
        if rest.strip() and not any(text.startswith(rest) for text in syntax):
            self._done = at
            self._deliver(CONTENT, len(self._text))

    def _add_calls(self, parsed: Parsed) -> bool:
        """Those before the first bad one. The caller would run whatever comes back as a call."""
        tools, calls = self._format.tools, self._parts.tool_calls
        for name, text in parsed.calls[: None if tools.parallel else 1]:
            arguments = json_object(self._format.markers.unmasked(text))
            tool = next((tool for tool in tools.allowed if tool.name == name), None)
            if arguments is None or tool is None:
                names = [span for span in parsed.spans if span.tag == TOOL_NAME]
                if 0 < len(calls) < len(names):
                    self._deliver_unread_call(names[len(calls) - 1].end, names[len(calls)].start)
                break
            if self._format.calls and self._format.calls.has_raw_strings:
                arguments = typed(arguments, tool)
            calls.append(ToolCall(f"call_{secrets.token_hex(12)}", name, arguments))
        return bool(calls)

    def _deliver_unread_call(self, earliest: int, name: int) -> None:
        """All from the start of the call whose name is at `name`."""
        assert self._format.calls
        starts = (
            m.start() for m in self._format.calls.trigger.finditer(self._text, earliest, name)
        )
        self._done = max(self._done, max(starts, default=name))
        self._deliver(CONTENT, len(self._text))
