"""Steering a reply as it is sampled: its constraint, its tool calls and its reasoning budget."""

import re
from dataclasses import dataclass
from itertools import takewhile

from ...cython_ext.model import Model
from ...formats.errors import DFlashError
from .constraint import Constraint
from .markers import MarkedText
from .reply_format import ReplyFormat

# How much of the latest text is searched for the start of a call.
_WINDOW = 256


@dataclass(frozen=True)
class Rules:
    """What a request's replies are held to."""

    # From the first token, or from where the calls begin.
    whole: Constraint | None = None
    calls: Constraint | None = None
    # The most tokens of reasoning.
    budget: int | None = None


class Guide:
    """It follows `text`, to which the sampler appends, whenever it is asked something."""

    def __init__(self, model: Model, format: ReplyFormat, rules: Rules, text: list[int]) -> None:
        self._model, self._format, self._rules = model, format, rules
        self._text, self._prompt_length = text, len(text)
        self._state: _State | None = None

    def mask(self) -> bytes | None:
        """A bit for each token that may come next. None if any may."""
        state = self._follow()
        if state.closing:
            token = state.closing[0]
            return (1 << token).to_bytes(self._model.vocab_size // 8 + 1, "little")
        try:
            return state.constraint.mask() if state.constraint else None
        except DFlashError:
            if self._rules.whole:
                raise
            # Nobody asked for this grammar, so the model goes on without it.
            state.constraint = None
            return None

    def banned(self) -> list[int]:
        """The tokens that may not come next, where there is no mask."""
        return self._follow().banned

    def forced(self) -> list[int]:
        """The tokens that have to come next."""
        state = self._follow()
        forced = state.closing or (state.constraint.forced() if state.constraint else [])
        # A tokenizer gives an id past its vocabulary for a character that it cannot spell.
        return list(takewhile(lambda token: token < self._model.vocab_size, forced))

    def allows(self, tokens: list[int]) -> bool:
        """Whether the text may go on with all of `tokens`."""
        constraint = self._follow().constraint
        return not constraint or constraint.allows(tokens)

    def _follow(self) -> "_State":
        # Taken out while it changes, so that after an interrupt it is built again.
        state, self._state = self._state, None
        state = state or _State(self._model, self._format, self._rules)
        for token in self._text[self._prompt_length + state.length :]:
            state.advance(token)
        self._state = state
        return state


class _State:
    """Where a reply stands after `length` tokens."""

    def __init__(self, model: Model, format: ReplyFormat, rules: Rules) -> None:
        self._model, self._format, self._rules = model, format, rules
        self.length = 0
        self.constraint = rules.whole.copy() if rules.whole else None
        # What is left of the tokens that end the reasoning, once its budget is spent.
        self.closing: list[int] = []
        # From then on, those with which the model would start its turn or its reasoning again.
        self.banned: list[int] = []
        self._marked = MarkedText(format.markers)
        self._reasoning = format.thinking.opened and not format.prefill
        self._reasoned = 0
        # The latest text of the reasoning, or of what came after it.
        calls = format.calls
        self._recent = calls.parser.prefix + format.prefill if calls else ""
        # The reply so far, for as long as it may be the start of reasoning.
        self._start: str | None = None if format.prefill or self._reasoning else ""
        self._awaits_calls = rules.calls is not None
        self._check_budget()

    def advance(self, token: int) -> None:
        new = self._marked.push(token, self._model)
        self.length += 1
        self._recent = self._recent[-_WINDOW:] + new
        del self.closing[:1]
        if self.constraint and not self._model.ends_text(token):
            self.constraint.advance(token)
        if self._reasoning:
            self._reason(new)
        elif opening := (self._format.thinking.opening or "").strip():
            self._check_opening(opening, new)
        if self._awaits_calls and not self._reasoning and self._marked.between_characters:
            self._check_calls()
        self._check_budget()

    def _reason(self, new: str) -> None:
        self._reasoned += 1
        text, ends = self._recent, self._format.thinking.ends
        if places := [at for end in ends if (at := text.find(end, -len(new) - len(end))) >= 0]:
            # The end may itself begin a call.
            self._reasoning, self._recent = False, text[min(places) :]

    def _check_opening(self, opening: str, new: str) -> None:
        if self._format.thinking.lead:
            # Each part of a reply has a header, so reasoning can begin after any other.
            self._reasoning = opening in self._recent[-len(new) - len(opening) :]
        elif self._start is not None:
            start = (self._start + new).lstrip()
            self._reasoning = start.startswith(opening)
            self._start = start if opening.startswith(start) and not self._reasoning else None
        if self._reasoning:
            self._recent = new

    def _check_budget(self) -> None:
        budget, thinking = self._rules.budget, self._format.thinking
        spent = self._reasoning and budget is not None and self._reasoned >= budget
        if not spent or self.closing or not self._marked.between_characters:
            return
        texts = [thinking.closing, thinking.closing.removesuffix(thinking.after_end)]
        if self._format.calls and thinking.after_end.strip():
            # The rest of the closing is the header of an answer, which would rule out a call.
            del texts[0]
        for text in texts:
            tokens = self._model.tokenize(text.encode(), midway=True)
            if not self.constraint or self.constraint.allows(tokens):
                self.closing, self.banned = tokens, self._openers()
                return

    def _openers(self) -> list[int]:
        model, format = self._model, self._format
        if format.thinking.lead or not format.parser:
            # Its calls have the same openers. Reasoning that opens again is closed at once.
            return []
        tokens = model.tokenize((format.parser.prefix + (format.thinking.opening or "")).encode())
        markers = (t for t in tokens if t in format.markers.names or not model.piece(t))
        return [token for token in markers if not model.ends_text(token)]

    def _check_calls(self) -> None:
        format, thinking = self._format, self._format.thinking
        assert format.calls and self._rules.calls
        prefix = format.calls.parser.prefix
        for found in format.calls.trigger.finditer(self._recent):
            at = found.start(found.lastindex or 0)
            start, text = self._recent[at : found.end()], self._recent[at:]
            before = self._recent[:at].removeprefix(prefix).removeprefix(thinking.end)
            # Ordinary text could be anything until it names a tool, and so could a header.
            is_header = start in prefix + thinking.closing
            is_sure = format.markers.pattern.search(start) and not is_header
            if not ((is_sure or self._names(text)) and format.may_begin_call(before, start)):
                continue
            for rest in (text, self._recent[found.end() :]):
                if rest and (constraint := self._rules.calls.after(rest, format.markers)):
                    self.constraint, self._awaits_calls = constraint, False
                    return

    def _names(self, text: str) -> bool:
        names = (re.escape(tool.name) for tool in self._format.tools.allowed)
        return bool(re.search(rf"(?:{'|'.join(names)})\W", text))
