"""Holding a text to a grammar, with llguidance."""

import re
from weakref import WeakKeyDictionary

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from ...formats.errors import DFlashError
from ..checks import native_errors
from ..target.model import LanguageModel
from .sandbox import ask_sandbox

_CAUSE_LENGTH = 300
_FIX = "Correct it, or make it simpler."
_tokenizers: WeakKeyDictionary[LanguageModel, LLTokenizer] = WeakKeyDictionary()


class Constraint:
    """A Lark grammar, and how far a text has come in it. Only the text's sampler advances it.

    It calls the target's tokenizer, so it may be used only while the target is loaded.
    """

    def __init__(self, subject: str, matcher: LLMatcher) -> None:
        self._subject, self.matcher = subject, matcher

    def copy(self) -> "Constraint":
        """One for another text."""
        return Constraint(self._subject, self.matcher.deep_copy())

    def forced(self) -> list[int]:
        """The tokens that have to come next."""
        return self.matcher.compute_ff_tokens()

    def allows(self, tokens: list[int]) -> bool:
        """Whether the text may go on with all of `tokens`."""
        return self.matcher.validate_tokens(tokens) == len(tokens)

    def failure(self) -> DFlashError:
        """Why its matcher gave up, or else that it was too slow."""
        # The lines with a bar quote our own grammar.
        lines = self.matcher.get_error().partition("\n<")[0].splitlines()
        cause = " ".join(line.strip() for line in lines if " | " not in line and line.strip(" ^"))
        cause = cause.partition("): ")[2] if cause.startswith("at ") else cause
        cause = cause.replace("NoExtensionBias", "no text fits it").partition(" Enable '")[0]
        return DFlashError(self._subject, cause[:_CAUSE_LENGTH] or "it takes too long", _FIX)


def compile_constraint(target: LanguageModel, subject: str, lark: str) -> Constraint:
    """Errors name `subject`."""
    # The sandbox has no vocabulary, so the tokens that the grammar names are left out.
    outcome, cause = ask_sandbox("grammar", re.sub(r"(?<=[ (])<\[\d+\]>", "", lark))
    if outcome == "failed":
        raise DFlashError(subject, cause, _FIX)
    limits = LLParserLimits(verbose_errors=False)
    constraint = Constraint(
        subject, LLMatcher(_tokenizer(target), lark, log_level=0, limits=limits)
    )
    # Many faults show only in the first mask.
    constraint.matcher.compute_bitmask()
    if constraint.matcher.is_error():
        raise constraint.failure()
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
