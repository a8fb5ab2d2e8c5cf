"""Turn messages into a prompt with a model's own Jinja template."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from ...formats.errors import DFlashError, StrPath
from ...formats.files import user_path
from ...formats.text import read_text
from ..checks import check_json
from .families import UNKNOWN, family_of
from .messages import declaration, template_messages
from .quoting import quoted
from .sandbox import ask_sandbox
from .tools import Tool

_TEMPLATE_FIX = "Write the prompt out in full and pass it raw (--raw), or use another model file."


@dataclass(frozen=True)
class ChatTemplate:
    """A template in Hugging Face's conventions. `subject` names its file in errors.

    With `control_names`, those stay text wherever the caller's data has them.
    """

    source: str
    subject: StrPath
    bos: str
    eos: str
    control_names: re.Pattern[str] | None = None

    def render(
        self,
        messages: Sequence[Mapping[str, object]],
        options: Mapping[str, object] | None = None,
        tools: Sequence[Tool] = (),
    ) -> str:
        """The prompt for the assistant's next turn. `options` become template variables."""
        family = family_of(self.source)
        quote = partial(quoted, names=self.control_names)
        declared = [declaration(tool, family) for tool in tools if family is not UNKNOWN]
        variables = {
            "bos_token": self.bos,
            "eos_token": self.eos,
            "add_generation_prompt": True,
            "tools": quote(declared) or None,
            "documents": None,
            **quote(_checked_options({} if options is None else options)),
            "messages": template_messages(messages, tools, self.source, family, quote),
        }
        outcome, text = ask_sandbox("render", self.source, variables)
        if outcome == "refused":
            cause = f"its chat template refuses these messages: {text}"
            raise DFlashError(self.subject, cause, "Change the messages or the template options.")
        if outcome == "failed":
            raise DFlashError(self.subject, f"its chat template failed: {text}", _TEMPLATE_FIX)
        check_json(self.subject, text, _TEMPLATE_FIX)
        return text


def read_template(name: StrPath) -> str:
    """A template to use in place of a model's own. One that does not compile is refused now."""
    source = read_text(user_path(name))
    outcome, cause = ask_sandbox("compile", source)
    if outcome == "failed" or "messages" not in source:
        cause = cause or "it never mentions messages"
        raise DFlashError(name, f"it is no chat template: {cause}", "Give a Jinja template.")
    return source


def _checked_options(options: object) -> dict[str, object]:
    subject, fix = "template options", 'Pass a dict such as {"enable_thinking": False}.'
    if not isinstance(options, Mapping) or not all(isinstance(name, str) for name in options):
        raise DFlashError(subject, "expected a dict with string keys", fix)
    if "messages" in options:
        raise DFlashError(subject, "an option cannot be named messages", fix)
    check_json(subject, dict(options), fix)
    return dict(options)
