"""A model's Jinja template, run by llama.cpp's chat layer in the sandbox."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...formats.errors import DFlashError, StrPath
from ...formats.files import user_path
from ...formats.text import read_text
from .sandbox import CPU_SECONDS, ask_sandbox

Json = dict[str, Any]

_FIX = "Give another template with --chat-template-file, or pass the prompt raw (--raw)."
# Some real templates take time quadratic in the messages. This many may take one more second.
_MESSAGES_IN_A_SECOND = 300
_MOST_SECONDS = 120.0
# The chat layer sets it to today, where transformers leaves it to the template.
_DATE = re.compile(r"\bdate_string\b")


@dataclass(frozen=True)
class ChatTemplate:
    """`subject` names its file in errors. csrc/chat.hpp has the fields of a request."""

    source: str
    subject: StrPath
    bos: str = ""
    eos: str = ""

    def capabilities(self) -> Json:
        """What the chat layer found out about it."""
        found: Json = self._ask("capabilities")
        return found

    def render(self, request: Json) -> Json:
        """The `prompt`, and the `generation_prompt` with which that ends."""
        rendered: Json = self._ask("render", request)
        return rendered

    def describe(self, request: Json) -> Json:
        """What `render` gives, and the parser of the reply."""
        described: Json = self._ask("describe", request)
        return described

    def parse(self, request: Json, text: str, complete: bool) -> Json | None:
        """The `spans` and `calls` of a reply, or None if it does not have the expected form."""
        parsed: Json | None = self._ask("parse", request, text, complete)
        return parsed

    def _ask(self, task: str, request: Json | None = None, *more: object) -> Any:
        arguments: list[object] = [_DATE.sub("given_date", self.source), self.bos, self.eos]
        seconds = CPU_SECONDS
        if request is not None:
            arguments.append(json.dumps(request | {"variables": _variables(request)}))
            seconds += min((len(request["messages"]) / _MESSAGES_IN_A_SECOND) ** 2, _MOST_SECONDS)
        outcome, text = ask_sandbox(task, *arguments, *more, seconds=seconds)
        if outcome == "refused":
            cause = f"its chat template refuses these messages: {text}"
            raise DFlashError(self.subject, cause, "Change the messages or the template options.")
        if outcome == "failed" and task == "parse":
            # The reply nests too deeply or takes too long, which is the model's doing.
            return None
        if outcome != "text":
            raise DFlashError(self.subject, f"its chat template failed: {text}", _FIX)
        return json.loads(text)


def _variables(request: Json) -> Json:
    given: Mapping[str, object] = request.get("variables", {})
    return {_DATE.sub("given_date", name): value for name, value in given.items()}


def read_template(name: StrPath) -> str:
    """A template to use in place of a model's own. One that does not compile is refused now."""
    source = read_text(user_path(name))
    outcome, cause = "failed", "it never mentions messages"
    if "messages" in source:
        outcome, cause = ask_sandbox("capabilities", source, "", "")
    if outcome != "text":
        raise DFlashError(name, f"it is no chat template: {cause}", "Give a Jinja template.")
    return source
