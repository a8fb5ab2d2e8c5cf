"""From what a caller passes as a prompt to the target's tokens."""

from collections.abc import Mapping
from typing import cast

from ...formats.errors import DFlashError, warn
from ..checks import check_type, checked_list, checked_tokens, native_errors
from ..options import Messages, Request
from ..target.model import LanguageModel
from .chat_template import ChatTemplate

_MAX_PROMPT_BYTES = 1 << 28
# More characters than a token usually has, and more tokens than cutting a text can add to it.
_CHARACTERS_A_TOKEN = 8
_CUT_MARGIN = 256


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


def prompt_tokens(target: LanguageModel, request: Request) -> list[int]:
    """The tokens of a prompt that leaves room for an answer.

    Text is one user message unless `raw`. Messages always go through the chat template.
    """
    prompt = request.prompt
    if isinstance(prompt, str):
        messages = [{"role": "user", "content": prompt}]
        text = prompt if request.raw else _render(target, messages, request)
        tokens = _tokenize_within_context(target, text)
    else:
        wanted = "a string, a list of messages or a list of token ids"
        items = checked_list("prompt", prompt, wanted)
        if any(isinstance(item, Mapping | str) for item in items):
            text = _render(target, cast(Messages, prompt), request)
            tokens = _tokenize_within_context(target, text)
        else:
            tokens = checked_tokens("prompt", items, target.weights.vocab_size)
    if not tokens:
        raise DFlashError("prompt", "it is empty", "Give some text.")
    if len(tokens) >= target.size:
        raise _too_long(f"its {len(tokens)} tokens", target.size)
    return tokens


def _too_long(tokens: str, context: int) -> DFlashError:
    cause = f"{tokens} leave no room in a context of {context}"
    return DFlashError("prompt", cause, "Shorten it, or raise --context.")


def _tokenize_within_context(target: LanguageModel, text: str) -> list[int]:
    """A huge text costs libllama much time and memory, so ever longer starts go first."""
    length = _CHARACTERS_A_TOKEN * (target.size + _CUT_MARGIN)
    while length < len(text):
        if len(tokenize(target, text[:length])) > target.size + _CUT_MARGIN:
            raise _too_long(f"its {len(text)} characters", target.size)
        length *= 2
    return tokenize(target, text)


def _render(target: LanguageModel, messages: Messages, request: Request) -> str:
    model, file = target.weights, target.file
    if file.chat_template is None:
        raise DFlashError(file.path, "it has no chat template", "Pass the prompt raw (--raw).")
    bos, eos = (
        model.piece(token, special=True).decode(errors="replace") if token >= 0 else ""
        for token in (model.bos, model.eos)
    )
    template = ChatTemplate(file.chat_template, file.path, bos, eos)
    text = template.render(messages, request.template_options)
    for name in request.template_options or ():
        if not file.template_mentions(name):
            warn(f"{file.path}: its chat template has no option {name}, so that has no effect")
    return text
