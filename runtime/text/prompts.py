"""From what a caller passes as a prompt to the target's tokens."""

from collections.abc import Mapping, Sequence
from typing import cast

from ...formats.errors import DFlashError, warn
from ..checks import check_type, checked_list, checked_tokens, native_errors
from ..options import Messages, Prompt, Request
from ..target.model import LanguageModel
from .chat_template import ChatTemplate
from .tools import Tool

_MAX_PROMPT_BYTES = 1 << 28
# More characters than a token usually has, and more tokens than cutting a text can add to it.
_CHARACTERS_A_TOKEN = 8
_CUT_MARGIN = 256


class PromptTooLong(DFlashError):
    """A prompt leaves no room for an answer."""


def tokenize(target: LanguageModel, text: str) -> list[int]:
    """The tokens of `text`, after one BOS where the target wants it."""
    check_type("prompt", text, str, "a string")
    try:
        data = text.encode()
    except UnicodeEncodeError:
        raise DFlashError("prompt", "it is not valid Unicode", "Pass it as UTF-8.") from None
    if len(data) > _MAX_PROMPT_BYTES:
        raise DFlashError("prompt", f"it has {len(data)} bytes", "Shorten it.")
    model = target.weights
    with native_errors(target.file.path, "tokenizing the prompt", "Check the target's tokenizer."):
        tokens = model.tokenize(data)
    if model.adds_bos and model.bos >= 0 and tokens[:1] != [model.bos]:
        tokens.insert(0, model.bos)
    return tokens


def chat_messages(request: Request) -> Messages | None:
    """The prompt as messages; None for raw text and token ids."""
    prompt = request.prompt
    if isinstance(prompt, str):
        return None if request.raw else [{"role": "user", "content": prompt}]
    items = checked_list("prompt", prompt, "a string, a list of messages or a list of token ids")
    return cast(Messages, prompt) if any(isinstance(i, Mapping | str) for i in items) else None


def plain_tokens(target: LanguageModel, prompt: Prompt) -> list[int]:
    """The tokens of raw text or token ids, which must leave room for an answer."""
    if isinstance(prompt, str):
        return tokens_within_context(target, prompt)
    return _with_room(checked_tokens("prompt", prompt, target.weights.vocab_size), target.size)


def tokens_within_context(target: LanguageModel, text: str) -> list[int]:
    """A huge text costs libllama much time and memory, so ever longer starts go first."""
    length = _CHARACTERS_A_TOKEN * (target.size + _CUT_MARGIN)
    while length < len(text):
        if len(tokenize(target, text[:length])) > target.size + _CUT_MARGIN:
            raise _too_long(f"its {len(text)} characters", target.size)
        length *= 2
    return _with_room(tokenize(target, text), target.size)


def _with_room(tokens: list[int], context: int) -> list[int]:
    if not tokens:
        raise DFlashError("prompt", "it is empty", "Give some text.")
    if len(tokens) >= context:
        raise _too_long(f"its {len(tokens)} tokens", context)
    return tokens


def _too_long(tokens: str, context: int) -> PromptTooLong:
    cause = f"{tokens} leave no room in a context of {context}"
    return PromptTooLong("prompt", cause, "Shorten it, or raise --context.")


def render(
    target: LanguageModel,
    messages: Messages,
    options: Mapping[str, object] | None = None,
    tools: Sequence[Tool] = (),
) -> str:
    """`messages` through the target's chat template."""
    model, file = target.weights, target.file
    if file.chat_template is None:
        raise DFlashError(file.path, "it has no chat template", "Pass the prompt raw (--raw).")
    bos, eos = (
        model.piece(token, special=True).decode(errors="replace") if token >= 0 else ""
        for token in (model.bos, model.eos)
    )
    text = ChatTemplate(file.chat_template, file.path, bos, eos).render(messages, options, tools)
    for name in options or ():
        if not file.template_mentions(name):
            warn(f"{file.path}: its chat template has no option {name}, so that has no effect")
    return text
