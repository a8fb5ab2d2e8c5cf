"""From what a caller passes as a prompt to the target's tokens."""

from collections.abc import Mapping, Sequence
from typing import cast

from ..cython_ext.model import Model
from ..formats.errors import DFlashError, warn
from ..formats.target_file import TargetFile
from .chat_template import ChatTemplate
from .checks import check_type, checked_list, checked_tokens, native_errors
from .options import Request

Messages = Sequence[Mapping[str, object]]
Prompt = str | Messages | Sequence[int]

_MAX_PROMPT_BYTES = 1 << 28


def tokenize(model: Model, file: TargetFile, text: str) -> list[int]:
    """The tokens of `text`, after one BOS where the target wants it."""
    check_type("prompt", text, str, "a string")
    try:
        data = text.encode()
    except UnicodeEncodeError:
        raise DFlashError("prompt", "it is not valid Unicode", "Pass it as UTF-8.") from None
    if len(data) > _MAX_PROMPT_BYTES:
        raise DFlashError("prompt", f"it has {len(data)} bytes", "Shorten it.")
    with native_errors(file.path, "tokenizing the prompt", "Check the target's tokenizer."):
        tokens = model.tokenize(data)
    if model.adds_bos and model.bos >= 0 and tokens[:1] != [model.bos]:
        tokens.insert(0, model.bos)
    return tokens


def prompt_tokens(model: Model, file: TargetFile, prompt: Prompt, request: Request) -> list[int]:
    """Text is one user message unless `raw`; messages always go through the chat template."""
    if isinstance(prompt, str):
        if request.raw:
            return tokenize(model, file, prompt)
        prompt = [{"role": "user", "content": prompt}]
    items = checked_list("prompt", prompt, "a string, a list of messages or a list of token ids")
    if not any(isinstance(item, Mapping | str) for item in items):
        return checked_tokens("prompt", items, model.vocab_size)
    if file.chat_template is None:
        raise DFlashError(file.path, "it has no chat template", "Pass the prompt raw (--raw).")
    bos, eos = (
        model.piece(token, special=True).decode(errors="replace") if token >= 0 else ""
        for token in (model.bos, model.eos)
    )
    template = ChatTemplate(file.chat_template, file.path, bos, eos)
    text = template.render(cast(Messages, prompt), request.template_options)
    for name in request.template_options or ():
        if not file.template_mentions(name):
            warn(f"{file.path}: its chat template has no option {name}, so that has no effect")
    return tokenize(model, file, text)
