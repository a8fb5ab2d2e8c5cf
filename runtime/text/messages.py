"""From messages as clients send them to the form that one chat template expects."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...formats.errors import DFlashError
from ..checks import check_json
from .call_syntax import checked_call
from .families import GPT_OSS, UNKNOWN, Family
from .tools import Tool

Message = dict[str, Any]

_FIX = 'Pass a list such as [{"role": "user", "content": "Hello"}].'
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
# Clients and templates each know the reasoning by one of these.
_REASONING = ("reasoning_content", "reasoning", "thinking")
_TOOLS_NOTE = """You can call these functions:
{}
To call one, answer with only {{"name": <function>, "arguments": <object>}}.

"""


def declaration(tool: Tool, family: Family) -> Message:
    """A tool as chat templates take it."""
    parameters = tool.parameters
    if family is GPT_OSS and "properties" in parameters:
        properties = {name: _default_as_text(x) for name, x in parameters["properties"].items()}
        parameters = parameters | {"properties": properties}
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _default_as_text(schema: object) -> object:
    """gpt-oss's template fails on any other default of a choice."""
    choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
    if not (isinstance(schema, dict) and choice) or isinstance(schema.get("default", ""), str):
        return schema
    return schema | {"default": json.dumps(schema["default"])}


def template_messages(
    messages: object,
    tools: Sequence[Tool],
    template: str,
    family: Family,
    quote: Callable[[Any], Any],
) -> list[Message]:
    """Checked copies of `messages`. All that the caller wrote goes through `quote`."""
    if isinstance(messages, str | bytes) or not isinstance(messages, Sequence) or not messages:
        raise DFlashError("messages", "expected a list of one or more messages", _FIX)
    turns = [_checked(f"messages[{index}]", message) for index, message in enumerate(messages)]
    _name_results(turns)
    if family is UNKNOWN and not tools and "tool_calls" in template:
        # Only the caller knows what form this template wants.
        turns = [
            dict(given) if "tool_calls" in turn else turn
            for given, turn in zip(messages, turns, strict=True)
        ]
    turns = quote(turns)
    turns = _place_instructions(turns, template, family)
    explains_tools = family is UNKNOWN and bool(tools)
    if explains_tools or (family is not UNKNOWN and not family.parallel_calls):
        turns = _one_call_each(turns)
    for turn in turns:
        if "tool_calls" in turn and (explains_tools or "tool_calls" not in template):
            turn["content"] += _written_calls(turn.pop("tool_calls"), family)
        if family is GPT_OSS and "tool_calls" in turn and turn["content"]:
            # Its template refuses a call that has both.
            turn.pop("thinking", None)
        if explains_tools and turn["role"] == "tool":
            turn.update(role="user", content=f"The function returned: {turn['content']}")
    if explains_tools:
        # Some templates refuse a system message, so none is added.
        listed = (
            json.dumps(quote(declaration(tool, family)["function"]), ensure_ascii=False)
            for tool in tools
        )
        turns[0]["content"] = _TOOLS_NOTE.format("\n".join(listed)) + turns[0]["content"]
    return turns


def text_of(subject: str, content: object, from_tool: bool = False) -> str:
    """Content that is a string, or a list of text parts."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise DFlashError(subject, "its content is not a string or a list of parts", _FIX)
    texts = []
    for part in content:
        if isinstance(part, dict) and part.get("type") in _TEXT_PARTS:
            part = part.get("text", part.get("refusal"))
        elif from_tool and isinstance(part, dict):
            # An agent could not take it back, so refusing would end its conversation.
            part = f"[{part.get('type')}: not shown]"
        if not isinstance(part, str):
            raise DFlashError(subject, "a part of its content is not text", "Send only text.")
        texts.append(part)
    return "\n".join(texts)


def _checked(subject: str, message: object) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise DFlashError(subject, "expected a dict whose role is a string", _FIX)
    # Templates ask whether a key is there, and clients send the absent ones as null.
    turn = {key: value for key, value in message.items() if value is not None}
    check_json(subject, turn, _FIX)
    content = turn.get("content", "" if _may_be_silent(turn) else None)
    turn["content"] = text_of(subject, content, from_tool=turn["role"] == "tool")
    if calls := turn.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise DFlashError(subject, "its tool_calls are not a list", _FIX)
        turn["tool_calls"] = [_checked_call(subject, call) for call in calls]
    reasoning = [turn[key] for key in _REASONING if isinstance(turn.get(key), str) and turn[key]]
    return dict.fromkeys(_REASONING, reasoning[0]) | turn if reasoning else turn


def _may_be_silent(turn: Message) -> bool:
    return turn["role"] in ("assistant", "tool") or "tool_calls" in turn


def _checked_call(subject: str, call: object) -> Message:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(call, dict) and isinstance(function, dict) and function.get("name")):
        raise DFlashError(subject, "a tool call has no name", "Send it back as it came.")
    name, arguments = str(function["name"]), function.get("arguments") or {}
    # Templates take an object, and OpenAI's API its text.
    try:
        name, arguments = checked_call(name, arguments)
    except (ValueError, RecursionError):
        arguments = {"arguments": arguments}
    return call | {"type": "function", "function": {"name": name, "arguments": arguments}}


def _place_instructions(turns: list[Message], template: str, family: Family) -> list[Message]:
    """Some templates drop or refuse any instructions but those of the first message."""
    only_first = family is GPT_OSS or "must be at the beginning" in template
    placed: list[Message] = []
    for turn in turns:
        if turn["role"] == "developer" and (only_first or "developer" not in template):
            turn["role"] = "system"
        if only_first and placed and turn["role"] == "system":
            if len(placed) == 1 and placed[0]["role"] == "system":
                placed[0]["content"] += "\n\n" + turn["content"]
                continue
            turn["role"] = "user"
        placed.append(turn)
    return placed


def _name_results(turns: list[Message]) -> None:
    names = {}
    for turn in turns:
        for call in turn.get("tool_calls", ()):
            names[str(call.get("id"))] = call["function"]["name"]
        if name := names.get(str(turn.get("tool_call_id", ""))):
            turn.setdefault("name", name)


def _one_call_each(turns: list[Message]) -> list[Message]:
    """Give each further call of a message a message of its own, just before its result."""
    split: list[Message] = []
    later: dict[str, Message] = {}
    for turn in turns:
        if call := later.pop(str(turn.get("tool_call_id", "")), None):
            split.append({"role": "assistant", "content": "", "tool_calls": [call]})
        calls = turn.get("tool_calls", ())
        if len(calls) > 1 and all("id" in call for call in calls):
            later = {str(call["id"]): call for call in calls[1:]}
            turn["tool_calls"] = calls[:1]
        split.append(turn)
    return split


def _written_calls(calls: list[Message], family: Family) -> str:
    opening, closing = family.call
    texts = (family.write_call(c["function"]["name"], c["function"]["arguments"]) for c in calls)
    return "\n".join(opening + text + closing for text in texts)
