"""From messages as clients send them to one checked form."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...formats.errors import DFlashError
from ..checks import check_json

Message = dict[str, Any]

_FIX = 'Pass a list such as [{"role": "user", "content": "Hello"}].'
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
# Clients know the reasoning by one of these.
_REASONING = ("reasoning_content", "reasoning", "thinking")
# As it stands in a result's `text`.
_INLINE_REASONING = re.compile(r"\s*<think>(.*?)</think>\s*", re.S)


def checked_messages(messages: object) -> list[Message]:
    """Copies whose content is a string, and whose calls have their arguments as an object."""
    if isinstance(messages, str | bytes) or not isinstance(messages, Sequence) or not messages:
        raise DFlashError("messages", "expected a list of one or more messages", _FIX)
    turns = [_checked(f"messages[{index}]", message) for index, message in enumerate(messages)]
    _name_results(turns)
    return turns


def json_object(text: str) -> dict[str, Any] | None:
    """None for any other text. NaN is not JSON, and no client could read it."""
    try:
        value = json.loads(text, strict=False)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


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
    for key in ("name", "tool_call_id"):
        if key in turn:
            turn[key] = str(turn[key])
    reasoning = [text for key in _REASONING if isinstance(text := turn.pop(key, None), str)]
    if turn["role"] == "assistant" and (inline := _INLINE_REASONING.match(turn["content"])):
        # Templates look for these tags, which are only text once they are quoted.
        turn["content"] = turn["content"][inline.end() :]
        reasoning.append(inline[1].strip())
    return turn | {"reasoning_content": next(filter(None, reasoning))} if any(reasoning) else turn


def _may_be_silent(turn: Message) -> bool:
    return turn["role"] in ("assistant", "tool") or "tool_calls" in turn


def _checked_call(subject: str, call: object) -> Message:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(call, dict) and isinstance(function, dict) and function.get("name")):
        raise DFlashError(subject, "a tool call has no name", "Send it back as it came.")
    name, given = str(function["name"]), function.get("arguments") or {}
    # OpenAI's API has the arguments as text.
    arguments = json_object(given) if isinstance(given, str) else given
    if not isinstance(arguments, dict):
        arguments = {"arguments": given}
    function = {"name": name, "arguments": arguments}
    return call | {"id": str(call.get("id") or ""), "type": "function", "function": function}


def _name_results(turns: list[Message]) -> None:
    names = {}
    for turn in turns:
        for call in turn.get("tool_calls", ()):
            names[call["id"]] = call["function"]["name"]
        if name := names.get(turn.get("tool_call_id")):
            turn.setdefault("name", name)
