"""What a small model's chat template puts around messages, found once by rendering a sample."""

from dataclasses import dataclass

from ....formats.errors import DFlashError
from ...checks import native_errors
from ...options import SamplingParams
from ...target.model import LoadedModel
from ...text.chat import apply_template, template_of
from ...text.prompts import tokenize
from ...text.tools import read_tools

_ROLES = ("user", "assistant", "user")
_CONTENT = "ContentOfMessage"


@dataclass(frozen=True)
class Frame:
    """The tokens before the user's first message, and those that change the speaker."""

    opening: list[int]
    to_assistant: list[int]
    to_user: list[int]


def frame_of(model: LoadedModel) -> Frame | None:
    """None without a template that works. Such a model is given the target's prompt as text."""
    if not model.file.chat_template:
        return None
    messages = [{"role": role, "content": _CONTENT} for role in _ROLES]
    template, no_tools = (
        template_of(model, model.file.chat_template),
        read_tools(None, "auto", True),
    )
    try:
        parts = apply_template(template, SamplingParams(), messages, no_tools).text.split(_CONTENT)
        if len(parts) != len(_ROLES) + 1:
            return None
        opening = tokenize(model, parts[0])
        with native_errors(model.file.path, "tokenizing its chat template", ""):
            to_user, to_assistant = (
                model.weights.tokenize(p.encode(), midway=True) for p in parts[2:]
            )
    except DFlashError:
        return None
    return Frame(opening, to_assistant, to_user) if min([0, *to_assistant, *to_user]) == 0 else None
