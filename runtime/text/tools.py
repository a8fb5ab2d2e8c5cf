"""The tools that a request offers, and which of them it lets the model call."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...formats.errors import DFlashError
from ..checks import check_json, checked_list

_NAME = re.compile(r'[^\s<>"]+')
_FIX = 'Give [{"type": "function", "function": {"name": ..., "parameters": ...}}].'


@dataclass(frozen=True)
class Tool:
    """A function. `parameters` is the JSON Schema of its arguments."""

    name: str
    description: str
    parameters: dict[str, Any]
    strict: bool = False

    def declaration(self) -> dict[str, object]:
        """As chat templates take it."""
        function = {"name": self.name, "description": self.description}
        return {"type": "function", "function": function | {"parameters": self.parameters}}


@dataclass(frozen=True)
class ToolUse:
    """The model is told of `offered`, and may call `allowed`."""

    offered: tuple[Tool, ...] = ()
    allowed: tuple[Tool, ...] = ()
    required: bool = False
    # Whether one reply may hold several calls.
    parallel: bool = False


def read_tools(tools: object, choice: object = None, parallel: bool = True) -> ToolUse:
    """From the options `tools` and `tool_choice`."""
    listed = [] if tools is None else checked_list("tools", tools, "a list of functions")
    offered = tuple(_read_tool(f"tools[{index}]", tool) for index, tool in enumerate(listed))
    if choice == "none" or (choice in (None, "auto") and not offered):
        return ToolUse()
    if choice in (None, "auto", "required") and offered:
        return ToolUse(offered, offered, choice == "required", parallel)
    name = _function(choice).get("name") if isinstance(choice, Mapping) else choice
    if named := tuple(tool for tool in offered if tool.name == name):
        return ToolUse(offered, named[:1], required=True)
    cause = f"no tool is named {name!r}" if offered else "there are no tools"
    raise DFlashError("tool_choice", cause, "Give auto, none, required or the name of a tool.")


def _function(value: Mapping[str, Any]) -> Mapping[str, Any]:
    inner = value.get("function")
    return inner if isinstance(inner, Mapping) else value


def _read_tool(subject: str, tool: object) -> Tool:
    if not isinstance(tool, Mapping) or tool.get("type", "function") != "function":
        raise DFlashError(subject, "it is not a function", _FIX)
    function = _function(tool)
    check_json(subject, dict(function), _FIX)
    name, parameters = function.get("name"), function.get("parameters") or {}
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise DFlashError(subject, "its name is missing, or has spaces, quotes or brackets", _FIX)
    if not (isinstance(parameters, dict) and isinstance(parameters.get("properties", {}), dict)):
        raise DFlashError(subject, "its parameters are not the JSON Schema of an object", _FIX)
    schema = {"type": "object", **(parameters or {"properties": {}})}
    return Tool(name, str(function.get("description") or ""), schema, bool(function.get("strict")))
