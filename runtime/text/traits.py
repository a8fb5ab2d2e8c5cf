"""What a template does with each kind of message, found by rendering small conversations."""

import functools
import re
from dataclasses import replace
from functools import cached_property

from ...formats.errors import DFlashError
from ..options import EFFORTS, THINKING
from .chat_template import ChatTemplate, Json

# The forms of a call's id, from its function's name and its number. Mistral's templates refuse any
# other than the first, and Kimi's show the second in place of the name.
_ID_FORMS = ("call{number:05d}", "functions.{name}:{number}")


def _turn(role: str, content: str) -> Json:
    return {"role": role, "content": content}


QUESTION = _turn("user", "Question0")
_ANSWER, _FOLLOW_UP = _turn("assistant", "Answer0"), _turn("user", "Question1")
_RULES = _turn("system", "Rule0"), _turn("system", "Rule1")
_PLACE = {"type": "object", "properties": {"Nested0": {"type": "string"}}}


def _tools(place: Json, **more: object) -> list[Json]:
    parameters = {"type": "object", "properties": {"place": place}, **more}
    function = {"name": "function0", "description": "Purpose0", "parameters": parameters}
    return [{"type": "function", "function": function}]


_TOOLS = _tools({"type": "string", "description": "Purpose1"})


class Traits:
    """Each is found when it is first needed. A template that fails a trial lacks the trait."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template, self._capabilities = template, template.capabilities()

    @cached_property
    def thinks(self) -> bool | None:
        """The chat layer always sets `enable_thinking`. This value is like leaving it out."""
        unset = _prompt(without_thinking(self._template), [QUESTION])
        for value in (True, False):
            if _prompt(self._template, [QUESTION], variables={THINKING: value}) == unset:
                return value
        return None

    @cached_property
    def takes_reasoning(self) -> bool:
        """Whether an earlier answer is still shown when it comes with its reasoning."""
        answer = _ANSWER | {"reasoning_content": "Thought0"}
        return self._shows([QUESTION, answer, _FOLLOW_UP], "Answer0")

    @cached_property
    def takes_two_instructions(self) -> bool:
        """Whether it shows both of two leading system messages."""
        return self._shows([*_RULES, QUESTION], "Rule0", "Rule1")

    @cached_property
    def takes_late_instructions(self) -> bool:
        """Whether it shows a system message in the middle of a conversation."""
        return self._shows([_RULES[0], QUESTION, _ANSWER, _RULES[1], _FOLLOW_UP], "Rule0", "Rule1")

    @cached_property
    def takes_two_questions(self) -> bool:
        """Whether a user may speak twice in a row."""
        return self._shows([QUESTION, _FOLLOW_UP], "Question0", "Question1")

    @cached_property
    def lists_tools(self) -> bool:
        """Whether it tells the model of the tools."""
        return self._shows([QUESTION], "function0", tools=_TOOLS)

    @cached_property
    def explains_convention(self) -> bool:
        """Whether its own words about tools ask for `<tool_call>`."""
        return self._shows([QUESTION], "<tool_call>", tools=_TOOLS)

    @cached_property
    def follows_references(self) -> bool:
        """Whether it shows what a `$ref` in a tool's schema points to."""
        tools = _tools({"$ref": "#/$defs/Place"}, **{"$defs": {"Place": _PLACE}})
        return self._shows([QUESTION], "Nested0", tools=tools)

    @cached_property
    def has_own_calls(self) -> bool:
        """Whether the chat layer can read calls in a syntax of the template's own."""
        request = {"messages": [QUESTION], "tools": _TOOLS, "choice": "required"}
        try:
            nodes = self._template.describe(request)["nodes"]
        except DFlashError:
            return False
        return any(text == "tool-name" for _, _, text, _, _ in nodes)

    @cached_property
    def writes_calls(self) -> bool:
        """Whether it shows the calls of earlier turns."""
        return self._shows(calling(), "Argument0", tools=_TOOLS)

    @cached_property
    def writes_several_calls(self) -> bool:
        """Whether one turn may hold more than one."""
        return self._shows(calling(count=2), "Argument0", "Argument1", tools=_TOOLS)

    @cached_property
    def writes_python_words(self) -> bool:
        """Whether it writes an argument's `True` as that word, between two tags."""
        messages = calling()
        messages[1]["tool_calls"][0]["function"]["arguments"] = {"place": True}
        return bool(re.search(r">\s*True\s*<", _prompt(self._template, messages, tools=_TOOLS)))

    @cached_property
    def shows_results(self) -> bool:
        """Whether it shows a message with the role `tool`, and not just as the user's."""
        *turns, result = calling()
        own, users = (
            _prompt(self._template, [*turns, result | {"role": role}], tools=_TOOLS)
            for role in ("tool", "user")
        )
        return "Result0" in own and own != users

    @cached_property
    def id_form(self) -> str | None:
        """The form that calls' ids must have, if any."""

        def names_call(form: str) -> bool:
            prompt = _prompt(self._template, calling(form, 1, "Called0"), tools=_TOOLS)
            return "Called0" in prompt.partition("Argument0")[0]

        return None if names_call("call_{number}") else next(filter(names_call, _ID_FORMS), None)

    def describe_calls(self) -> str:
        """How calls are made, in a line."""
        syntax = "the template's own syntax" if self.has_own_calls else "JSON in <tool_call>"
        lister = "the template lists the tools" if self.lists_tools else "we list the tools"
        return f"{syntax}; {lister}"

    def effort_variables(self, effort: str) -> Json:
        """Those that ask for `effort`, or for the nearest that the template has."""
        variables: Json = {THINKING: effort != "none"}
        levels = self._capabilities["reasoning_effort_levels"]
        if len(levels) == len(EFFORTS):
            # It prints whatever it is given, and its model knows the usual three.
            levels = ["low", "medium", "high"]
        if not levels:
            return variables
        ranks = [EFFORTS.index(level) for level in levels if level != "none" or effort == "none"]
        if not self._capabilities["reasoning_effort_rejected"]:
            # The level that it takes by default is not listed, and lies beyond those that are.
            low, high = EFFORTS.index("low"), EFFORTS.index("high")
            if all(rank > low for rank in ranks):
                ranks.append(low)
            if all(rank < high for rank in ranks):
                ranks.append(high)
        nearest = min(sorted(ranks), key=lambda rank: abs(rank - EFFORTS.index(effort)), default=0)
        return variables | {"reasoning_effort": EFFORTS[nearest]}

    def _shows(self, messages: list[Json], *words: str, tools: list[Json] | None = None) -> bool:
        prompt = _prompt(self._template, messages, tools=tools)
        return all(word in prompt for word in words)


traits_of = functools.lru_cache(maxsize=16)(Traits)


def without_thinking(template: ChatTemplate) -> ChatTemplate:
    """One to which `enable_thinking` is undefined."""
    return replace(template, source=template.source.replace(THINKING, "unset_thinking"))


def _prompt(template: ChatTemplate, messages: list[Json], **more: object) -> str:
    try:
        return str(template.render({"messages": messages, **more})["prompt"])
    except DFlashError:
        return ""


def calling(id_form: str = _ID_FORMS[0], count: int = 1, name: str = "function0") -> list[Json]:
    """A question, `count` calls and their results."""
    calls, results = [], []
    for number in range(count):
        id = id_form.format(name=name, number=number)
        function = {"name": name, "arguments": {"place": f"Argument{number}"}}
        calls.append({"id": id, "type": "function", "function": function})
        results.append(_turn("tool", f"Result{number}") | {"tool_call_id": id, "name": name})
    return [QUESTION, _turn("assistant", "") | {"tool_calls": calls}, *results]
