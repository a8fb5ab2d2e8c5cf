"""How a reply after one prompt gets to its reasoning and to its answer."""

import re
from dataclasses import dataclass

from ...formats.errors import DFlashError
from .syntax import CONTENT, REASONING, Parser

_THOUGHT, _ANSWER = "Thought0", "Answer0"


@dataclass(frozen=True)
class Thinking:
    """A reply is `lead` and the answer, or `opening`, the reasoning, `closing` and the answer."""

    # None where the reply cannot reason, and empty where the prompt has opened the reasoning.
    opening: str | None = None
    closing: str = ""
    # What ends the reasoning. The first is the start of `closing`.
    ends: tuple[str, ...] = ()
    lead: str = ""
    # The template knows of no reasoning, so the chat layer does not read it.
    assumed: bool = False

    @property
    def opened(self) -> bool:
        """Whether the reply starts inside the reasoning."""
        return self.opening == ""

    @property
    def end(self) -> str:
        """The usual one of `ends`."""
        return self.ends[0] if self.ends else ""

    @property
    def after_end(self) -> str:
        """The rest of `closing`."""
        return self.closing.partition(self.end)[2] if self.ends else ""


def thinking_of(parser: Parser) -> Thinking:
    """From the turns that the template writes. Only what `parser` reads back is believed."""
    prompt = parser.described["prompt"]
    turn = {"role": "assistant", "content": _ANSWER}
    reasoned = turn | {"reasoning_content": _THOUGHT}
    written = [
        _before_answer(parser, reasoned, {"answer_follows": False}),
        _before_answer(parser, reasoned, {"continue": "content"}),
    ]
    written = [_after(prompt, text) for text in written]
    whole = _before_answer(parser, turn, {"answer_follows": False})
    direct = _after(prompt, whole)
    pairs = [text.partition(_THOUGHT)[::2] for text in written if _THOUGHT in text]
    opened = _reads(parser, _THOUGHT, reasoning=True)
    # Each pair is an opening and a closing, such as `<think>` and `</think>`. A lead is a header
    # such as `<|channel|>final<|message|>`, or else an empty reasoning.
    leads = ("", direct, *re.findall(r"<[^<>]+>$", whole), *(a + b for a, b in pairs))
    lead = next((text for text in leads if _reads(parser, text + _ANSWER, answer=True)), "")
    ends = [end.strip() for end in parser.described["thinking_ends"]]
    if parser.prefix.rstrip().endswith(("</think>", *ends)):
        return Thinking(lead=lead)
    for opening, closing in [*pairs, *((a, b + lead) for a, b in pairs)]:
        opening, lead = ("", "") if opened else (opening, lead)
        if _reads(parser, opening + _THOUGHT + closing + _ANSWER, reasoning=True, answer=True):
            first = next((end for end in ends if closing.lstrip().startswith(end)), None)
            first = first or re.split(r"(?<=[>\]])", closing.strip())[0]
            if _THOUGHT not in written[0] and closing == first:
                closing = _with_line_breaks(first, parser.template.source)
            return Thinking(opening, closing, tuple(dict.fromkeys([first, *ends])), lead)
    # Fine-tunes often reason though their template says nothing of it.
    opening = "" if prompt.rstrip().endswith("<think>") else "<think>"
    closing = _with_line_breaks("</think>", parser.template.source)
    return Thinking(opening, closing, ("</think>",), lead, assumed=True)


def _before_answer(parser: Parser, turn: dict[str, str], how: dict[str, object]) -> str:
    """What the template writes up to the answer, when `turn` follows."""
    request = parser.request | how | {"messages": [*parser.request["messages"], turn]}
    try:
        return str(parser.template.render(request)["prompt"]).rpartition(_ANSWER)[0]
    except DFlashError:
        return ""


def _after(prompt: str, text: str) -> str:
    differences = (at for at, (a, b) in enumerate(zip(prompt, text, strict=False)) if a != b)
    return text[next(differences, len(prompt)) :]


def _reads(parser: Parser, text: str, reasoning: bool = False, answer: bool = False) -> bool:
    """Whether `parser` finds just those parts in `text`."""
    parsed = parser.parse(text)
    found = {(s.tag, text[s.start : s.end].strip()) for s in parsed.spans} if parsed else set()
    wanted = [(REASONING, _THOUGHT)] * reasoning + [(CONTENT, _ANSWER)] * answer
    return {part for part in found if part[1]} == set(wanted)


def _with_line_breaks(tag: str, source: str) -> str:
    """As a template writes it anywhere, such as for an empty reasoning."""
    found = re.findall(rf"\n?{re.escape(tag)}\n{{0,2}}", source.replace("\\n", "\n"))
    return str(max(found, key=len, default=tag))
