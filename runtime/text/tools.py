"""The tools that a request offers, and which of them it lets the model call."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...formats.errors import DFlashError
from ..checks import check_json, checked_list

_NAME = re.compile(r'[^\s<>"]+')
# As OpenAI, Anthropic and MCP name it.
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
_DEEPEST = 64
_FIX = 'Give [{"type": "function", "function": {"name": ..., "parameters": ...}}].'


@dataclass(frozen=True)
class Tool:
    """A function. `parameters` is the JSON Schema of its arguments."""

    name: str
    description: str
    parameters: dict[str, Any]
    strict: bool = False

    def declared(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """As the chat layer takes it, with some form of its parameters."""
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolUse:
    """The model is told of `offered`, and may call `allowed`."""

    offered: tuple[Tool, ...] = ()
    allowed: tuple[Tool, ...] = ()
    required: bool = False
    # Whether one reply may hold several calls.
    parallel: bool = False


def read_tools(tools: object, choice: object, parallel: bool) -> ToolUse:
    """From the options `tools` and `tool_choice`."""
    listed = [] if tools is None else checked_list("tools", tools, "a list of functions")
    offered = tuple(_read_tool(f"tools[{index}]", tool) for index, tool in enumerate(listed))
    allowed = offered
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        subset = _inner(choice, "allowed_tools")
        named = checked_list("tool_choice", subset.get("tools"), "a list of functions")
        names = {_read_tool("tool_choice", tool).name for tool in named}
        choice, allowed = subset.get("mode"), tuple(t for t in offered if t.name in names)
    if choice == "none" or (choice in (None, "auto") and not allowed):
        return ToolUse()
    if choice in (None, "auto", "required") and allowed:
        return ToolUse(offered, allowed, choice == "required", parallel)
    name = _inner(choice, "function").get("name") if isinstance(choice, Mapping) else choice
    for tool in allowed:
        if tool.name == name:
            return ToolUse(offered, (tool,), required=True)
    cause = f"no tool is named {name!r}" if allowed else "there are no tools"
    raise DFlashError("tool_choice", cause, "Give auto, none, required or the name of a tool.")


def _inner(value: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    """Chat nests under `key` what Responses does not."""
    inner = value.get(key)
    return inner if isinstance(inner, Mapping) else value


def _depth(value: object) -> int:
    depth, level = 0, [value]
    while level := [part for part in level if isinstance(part, dict | list)]:
        level = [x for part in level for x in (part.values() if isinstance(part, dict) else part)]
        depth += 1
    return depth


def _read_tool(subject: str, tool: object) -> Tool:
    if not isinstance(tool, Mapping) or tool.get("type", "function") != "function":
        raise DFlashError(subject, "it is not a function", _FIX)
    function = _inner(tool, "function")
    check_json(subject, dict(function), _FIX)
    name = function.get("name")
    parameters: object = next(filter(None, map(function.get, _SCHEMA_KEYS)), {})
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise DFlashError(subject, "its name is missing, or has spaces, quotes or brackets", _FIX)
    if not (isinstance(parameters, dict) and isinstance(parameters.get("properties", {}), dict)):
        raise DFlashError(subject, "its parameters are not the JSON Schema of an object", _FIX)
    if _depth(parameters) > _DEEPEST:
        cause = f"its parameters nest more than {_DEEPEST} deep"
        raise DFlashError(subject, cause, "Flatten them, or use $ref.")
    schema = {"type": "object", **(parameters or {"properties": {}})}
    return Tool(name, str(function.get("description") or ""), schema, bool(function.get("strict")))
