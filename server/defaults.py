"""From an `Ask` to a `Request`: the body wins, then `serve`'s flags, then the GGUF."""

from typing import cast

from ..formats.errors import DFlashError
from ..formats.prompts import with_system
from ..runtime.options import THINKING, Infill, Prompt, Request
from ..runtime.target.model import LanguageModel
from ..runtime.text.job import prepare
from ..runtime.text.sampling import default_sampling, in_range
from .exchange import Ask
from .fields import Json

# OpenAI's, for a text completion.
_RAW_MAX_TOKENS = 16
_CONSTRAINTS = {"grammar", "json_schema", "regex"}
_TOOLS = {"tools", "tool_choice"}
_ONLY_IN_A_CHAT = _TOOLS | {"template_options", "reasoning_effort", "reasoning_budget"}


class Defaults:
    """`flags` are the options that were given to `serve`. Those that cannot work are refused."""

    def __init__(self, target: LanguageModel, flags: Json, system: str | None) -> None:
        self._target, self._flags, self._system = target, flags, system
        self._sampling = default_sampling(target)
        self._check()

    def request(self, ask: Ask, prompt: Prompt) -> Request:
        """For one of the prompts of `ask`."""
        flags, raw = self._flags_for(ask), ask.options.get("raw")
        limit = {"max_tokens": _RAW_MAX_TOKENS} if raw and not isinstance(prompt, Infill) else {}
        options = in_range(self._sampling | limit | flags | ask.options, self._target.size)
        variables = flags.get("template_options", {}) | ask.template_options
        # Clients send the same to every model, so those that this one lacks get no warning.
        mentions = self._target.file.template_mentions
        options["template_options"] = {name: x for name, x in variables.items() if mentions(name)}
        if not raw:
            prompt = with_system(cast(list[Json], prompt), self._system)
        return Request(prompt, **options)

    def _flags_for(self, ask: Ask) -> Json:
        """Without those that would contradict what the request asks for by another name."""
        own = ask.options
        dropped = set(_ONLY_IN_A_CHAT) if own.get("raw") else set()
        if own.keys() & (_CONSTRAINTS | {"tools"}) or own.get("continue_final_message"):
            dropped |= _CONSTRAINTS | (_TOOLS if "tools" in self._flags else set())
        if ask.template_options.get(THINKING) and self._flags.get("reasoning_effort") == "none":
            dropped.add("reasoning_effort")
        flags = {name: value for name, value in self._flags.items() if name not in dropped}
        if "reasoning_effort" in own:
            variables = flags.get("template_options", {}).items()
            implied = THINKING, "reasoning_effort"
            flags["template_options"] = {name: x for name, x in variables if name not in implied}
        return flags

    def _check(self) -> None:
        """This also starts the sandbox, which the first callers would otherwise wait for."""
        hello = [{"role": "user", "content": "Hello"}]
        try:
            prepare(self._target, Request(hello))
        except DFlashError:
            # Whatever the flags, so the model may only be meant for text completions.
            prepare(self._target, self.request(Ask([], {"raw": True}, {}), [0]))
        else:
            prepare(self._target, Request(with_system(hello, self._system), **self._flags))
