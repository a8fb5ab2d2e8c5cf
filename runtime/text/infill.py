"""The prompt that asks a model for the text between a prefix and a suffix."""

from ...formats.errors import DFlashError
from ..options import Infill
from ..target.model import LanguageModel
from .prompts import plain_tokens, text_tokens

# In tokens, what llama-server keeps by default of the two sides together, and of the prefix.
_AROUND_CURSOR, _BEFORE_CURSOR = 2048, 1536
# llama-server would let other files take even this, and then refuse the prompt.
_ANSWER_ROOM = 128


def infill_tokens(target: LanguageModel, infill: Infill) -> list[int]:
    """In llama-server's layout, which is that of Qwen2.5-Coder's training."""
    model = target.weights
    before, after, middle, _, _ = model.infill_tokens()
    if min(before, after, middle) < 0:
        cause = "the target has no tokens for filling in the middle"
        raise DFlashError("suffix", cause, "Use a model that was trained for that.")
    prefix, line, suffix = (
        text_tokens(target, text) for text in (infill.prefix, infill.line, infill.suffix)
    )
    others = _other_files(target, infill.files)
    if infill.cut_to_fit:
        prefix = prefix[-_BEFORE_CURSOR:]
        suffix = suffix[: max(_AROUND_CURSOR - _BEFORE_CURSOR - 2 - len(line), 0)]
    start = [model.bos] if model.adds_bos and model.bos >= 0 else []
    own = [*start, before, *prefix, *line, after, *suffix, middle]
    if infill.cut_to_fit:
        room = target.size - max(_AROUND_CURSOR - 2, len(own) + _ANSWER_ROOM)
        others = others[max(len(others) - room, 0) :]
    return plain_tokens(target, others + own)


def _other_files(target: LanguageModel, files: tuple[tuple[str, str], ...]) -> list[int]:
    """With the placeholders that llama-server has for the repository's name and this file's."""
    *_, repository, separator = target.weights.infill_tokens()
    tokens = [repository, *text_tokens(target, "myproject\n")] if repository >= 0 else []
    for name, text in files:
        if separator >= 0:
            tokens += [separator, *text_tokens(target, f"{name}\n")]
        else:
            tokens += text_tokens(target, "\n\n--- snippet ---\n\n")
        tokens += text_tokens(target, text)
    if separator >= 0:
        tokens += [separator, *text_tokens(target, "filename\n")]
    return tokens
