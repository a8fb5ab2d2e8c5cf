"""Holding a text to a grammar, with llguidance."""

import re
import time
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from ...formats.errors import DFlashError
from ..checks import native_errors
from ..target.model import LanguageModel
from .markers import Markers
from .sandbox import ask_sandbox

_CAUSE_LENGTH = 300
_FIX = "Correct it, or make it simpler."
# llguidance's own limits let a grammar hold up every caller's round for longer than this.
_SLOWEST_MASK = 0.5
_tokenizers: WeakKeyDictionary[LanguageModel, LLTokenizer] = WeakKeyDictionary()


class Constraint:
    """A Lark grammar, and how far a text has come in it.

    It calls the target's tokenizer, so it may be used only while the target is loaded.
    """

    def __init__(
        self, subject: str, matcher: LLMatcher, tokenizer: LLTokenizer, any_tokens: bool
    ) -> None:
        self._subject, self._matcher, self._tokenizer = subject, matcher, tokenizer
        self._any_tokens = any_tokens

    def copy(self) -> "Constraint":
        """One for another text."""
        return Constraint(
            self._subject, self._matcher.deep_copy(), self._tokenizer, self._any_tokens
        )

    def after(self, text: str, markers: Markers) -> "Constraint | None":
        """A copy that has read a marked `text`, if the grammar allows that."""
        tokens = []
        for index, part in enumerate(markers.pattern.split(text)):
            if index % 2:
                tokens.append(markers.ids[part])
            else:
                tokens += self._tokenizer.greedy_tokenize(markers.unmasked(part))
        copy = self.copy()
        return copy if all(map(copy._matcher.consume_token, tokens)) else None

    def advance(self, token: int) -> None:
        """If the grammar does not allow `token`, the next mask fails."""
        self._matcher.consume_token(token)

    def mask(self) -> bytes:
        """A bit for each token that may come next."""
        started = time.thread_time()
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error() or time.thread_time() - started > _SLOWEST_MASK:
            raise self._failure()
        return mask

    def forced(self) -> list[int]:
        """The usual tokens of the text that has to come next."""
        if not self._any_tokens:
            return self._matcher.compute_ff_tokens()
        # Asking commits a matcher to the text, after which it fails on a marker in it.
        text = self._matcher.deep_copy().compute_ff_bytes()
        return self._tokenizer.tokenize_partial(text)[0] if text else []

    def allows(self, tokens: Sequence[int]) -> bool:
        """Whether the text may go on with all of `tokens`."""
        return self._matcher.validate_tokens(list(tokens)) == len(tokens)

    def _failure(self) -> DFlashError:
        """Why its matcher gave up, or else that it was too slow."""
        # The lines with a bar quote our own grammar.
        lines = self._matcher.get_error().partition("\n<")[0].splitlines()
        cause = " ".join(line.strip() for line in lines if " | " not in line and line.strip(" ^"))
        cause = cause.partition("): ")[2] if cause.startswith("at ") else cause
        cause = cause.replace("NoExtensionBias", "no text fits it").partition(" Enable '")[0]
        return DFlashError(self._subject, cause[:_CAUSE_LENGTH] or "it takes too long", _FIX)


def compile_constraint(
    target: LanguageModel, subject: str, lark: str, any_tokens: bool = False
) -> Constraint:
    """Errors name `subject`. Text that has to come gets its usual tokens, unless `any_tokens`."""
    if any_tokens:
        lark = '%llguidance {"no_forcing": true}\n' + lark
    # The sandbox has no vocabulary, so a character stands for each token that the grammar names.
    outcome, cause = ask_sandbox("grammar", re.sub(r"(?<=[ (])<\[\d+\]>", '"#"', lark))
    if outcome != "text":
        raise DFlashError(subject, cause, _FIX)
    limits, tokenizer = LLParserLimits(verbose_errors=False), _tokenizer(target)
    matcher = LLMatcher(tokenizer, lark, log_level=0, limits=limits)
    constraint = Constraint(subject, matcher, tokenizer, any_tokens)
    # Many faults show only in the first mask.
    matcher.compute_bitmask()
    if matcher.is_error():
        raise constraint._failure()
    return constraint


def _tokenizer(target: LanguageModel) -> LLTokenizer:
    if target not in _tokenizers:
        model = target.weights
        vocabulary, tokenize = model.tokenizer_addresses()
        pieces = [
            # llguidance lets no text match a piece that starts with this byte.
            b"\xff" + model.piece(token, special=True)
            if target.is_control(token)
            else model.piece(token)
            for token in range(model.vocab_size)
        ]
        fix = "Use a GBNF grammar."
        with native_errors(target.file.path, "constraining its tokens", fix, ValueError):
            _tokenizers[target] = LLTokenizer.from_llamacpp(  # type: ignore[attr-defined]
                tokens=pieces,
                vocab_ptr=vocabulary,
                tokenize_fptr=tokenize,
                eos_token=sorted(model.end_tokens),
            )
    return _tokenizers[target]
