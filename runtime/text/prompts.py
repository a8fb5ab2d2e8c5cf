"""From what a caller passes as a prompt to the target's tokens."""

from collections.abc import Mapping
from typing import cast

from ...formats.errors import DFlashError
from ..checks import check_type, checked_list, checked_tokens, native_errors
from ..options import Infill, Messages, Prompt, Request
from ..target.model import LanguageModel, LoadedModel
from .markers import BREAK

_MAX_PROMPT_BYTES = 1 << 28
# More characters than a token usually has, and more tokens than cutting a text can add to it.
_CHARACTERS_A_TOKEN = 8
_CUT_MARGIN = 256
_MOST_COUNTED = 1 << 17
# The least that a suggested context leaves for the answer.
_ANSWER_ROOM = 512


class PromptTooLong(DFlashError):
    """A prompt leaves no room for an answer."""


def tokenize(target: LoadedModel, text: str) -> list[int]:
    """The tokens of `text`, after one BOS where the target wants it."""
    tokens, model = text_tokens(target, text, special=True), target.weights
    if model.adds_bos and model.bos >= 0 and tokens[:1] != [model.bos]:
        tokens.insert(0, model.bos)
    return tokens


def text_tokens(target: LoadedModel, text: str, special: bool = False) -> list[int]:
    """Only with `special` do the names of control tokens become those tokens."""
    check_type("prompt", text, str, "a string")
    text = target.file.vocabulary.normalised(text)
    try:
        parts = [part.encode() for part in text.split(BREAK)]
    except UnicodeEncodeError:
        raise DFlashError("prompt", "it is not valid Unicode", "Pass it as UTF-8.") from None
    if (size := sum(map(len, parts))) > _MAX_PROMPT_BYTES:
        raise DFlashError("prompt", f"it has {size} bytes", "Shorten it.")
    model = target.weights
    with native_errors(target.file.path, "tokenizing the prompt", "Check the target's tokenizer."):
        tokens = model.tokenize(parts[0], special=special)
        for part in parts[1:]:
            tokens += model.tokenize(part, midway=True, special=special)
    if min(tokens, default=0) < 0:
        # libllama's stand-in for an unknown character, in a vocabulary that has no token for one.
        cause = "the target's tokenizer has no token for one of its characters"
        raise DFlashError("prompt", cause, "Leave that character out.")
    return tokens


def chat_messages(request: Request) -> Messages | None:
    """The prompt as messages; None for raw text and token ids."""
    prompt = request.prompt
    if request.suffix is not None or isinstance(prompt, Infill):
        return None
    if isinstance(prompt, str):
        return None if request.raw else [{"role": "user", "content": prompt}]
    items = checked_list("prompt", prompt, "a string, a list of messages or a list of token ids")
    return cast(Messages, prompt) if items and isinstance(items[0], Mapping | str) else None


def plain_tokens(target: LanguageModel, prompt: Prompt) -> list[int]:
    """The tokens of raw text or token ids, which must leave room for an answer."""
    if isinstance(prompt, str):
        return tokens_within_context(target, prompt)
    assert not isinstance(prompt, Infill)
    _require_room(len(prompt), target)
    return checked_tokens("prompt", prompt, target.weights.vocab_size)


def tokens_within_context(target: LanguageModel, text: str) -> list[int]:
    """A huge text costs libllama much time and memory, so ever longer starts go first."""
    trained = target.file.context_length
    # Up to here a larger context would help, and the error has to say how large.
    most = max(target.size, min(trained, _MOST_COUNTED)) + _CUT_MARGIN
    length = _CHARACTERS_A_TOKEN * most
    while length < len(text):
        if len(tokenize(target, text[:length])) > most:
            raise _too_long(f"its {len(text)} characters", target, "Shorten it.")
        length *= 2
    tokens = tokenize(target, text)
    _require_room(len(tokens), target)
    return tokens


def _require_room(length: int, target: LanguageModel) -> None:
    if not length:
        raise DFlashError("prompt", "it is empty", "Give some text.")
    if length < target.size:
        return
    advice = context_advice(target, length, (length // _ANSWER_ROOM + 2) * _ANSWER_ROOM)
    raise _too_long(f"its {length} tokens", target, f"Shorten it, or {advice}.")


def context_advice(target: LanguageModel, needed: int, wanted: int) -> str:
    """Names a context of over `needed` tokens, within the model's training if there is one."""
    trained = target.file.context_length
    if needed < trained:
        return f"raise --context to {min(wanted, trained)}"
    return f"raise --context to {wanted}, past the model's training ({trained})"


def _too_long(tokens: str, target: LanguageModel, fix: str) -> PromptTooLong:
    return PromptTooLong("prompt", f"{tokens} leave no room in a context of {target.size}", fix)
