"""Fitting a conversation to one template, so that it drops and refuses nothing."""

from collections.abc import Callable, Sequence
from typing import Any

from . import convention
from .chat_template import Json
from .messages import Message
from .schemas import inlined, spelled_out
from .tools import Tool
from .traits import Traits

# Set on a turn that was given to the user because the template has no place for it.
_MOVED = "moved"


def fitted(
    messages: list[Message],
    tools: Sequence[Tool],
    traits: Traits,
    quote: Callable[[Any], Any],
    spell_out: bool = False,
) -> Json:
    """A request's `messages` and `tools`. All that the caller wrote goes through `quote`."""
    turns = _place_instructions(quote(messages), traits)
    if any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns):
        turns = _place_calls(turns, traits)
    turns = _join_moved(turns, traits)
    for turn in turns:
        if "reasoning_content" in turn and not traits.takes_reasoning:
            del turn["reasoning_content"]
    declarations = []
    for tool in tools:
        schema = tool.parameters
        if spell_out or (traits.lists_tools and not traits.follows_references):
            schema = inlined(schema)
        declarations.append(quote(tool.declared(spelled_out(schema) if spell_out else schema)))
    if tools:
        _explain_tools(turns, declarations, traits)
    return {"messages": turns, "tools": declarations if tools and traits.lists_tools else []}


def _place_instructions(turns: list[Message], traits: Traits) -> list[Message]:
    placed: list[Message] = []
    leading = True
    for turn in turns:
        if turn["role"] == "developer":
            turn["role"] = "system"
        if turn["role"] != "system":
            leading = False
        elif leading and placed and not traits.takes_two_instructions:
            placed[0]["content"] += "\n\n" + turn["content"]
            continue
        elif not leading and not traits.takes_late_instructions:
            turn |= {"role": "user", _MOVED: True}
        placed.append(turn)
    return placed


def _place_calls(turns: list[Message], traits: Traits) -> list[Message]:
    by_template = traits.has_own_calls and traits.writes_calls
    if by_template and traits.id_form:
        _renumber_calls(turns, traits.id_form)
    if by_template and not traits.writes_several_calls:
        turns = _one_call_each(turns)
    for turn in turns:
        if "tool_calls" in turn and not by_template:
            calls = convention.written_calls(turn.pop("tool_calls"), traits.has_own_calls)
            turn["content"] = "\n".join(filter(None, [turn["content"], calls]))
        if turn["role"] == "tool" and not traits.shows_results:
            turn |= {"role": "user", "content": convention.written_result(turn["content"])}
            turn[_MOVED] = True
    return turns


def _renumber_calls(turns: list[Message], form: str) -> None:
    ids: dict[str, str] = {}
    number = 0
    for turn in turns:
        for call in turn.get("tool_calls", ()):
            new = form.format(name=call["function"]["name"], number=number)
            ids[call["id"]], call["id"], number = new, new, number + 1
        if turn["role"] == "tool" and (id := ids.get(turn.get("tool_call_id", ""))):
            turn["tool_call_id"] = id


def _one_call_each(turns: list[Message]) -> list[Message]:
    """Give each further call of a message a message of its own, just before its result."""
    split: list[Message] = []
    later: list[Message] = []

    def add_calls(count: int) -> None:
        split.extend({"role": "assistant", "content": "", "tool_calls": [c]} for c in later[:count])
        del later[:count]

    for turn in turns:
        ids = [call["id"] for call in later]
        if turn["role"] != "tool":
            add_calls(len(later))
        elif turn.get("tool_call_id") in ids:
            later.insert(0, later.pop(ids.index(turn["tool_call_id"])))
            add_calls(1)
        if calls := turn.get("tool_calls"):
            turn["tool_calls"], later[:] = calls[:1], calls[1:]
        split.append(turn)
    add_calls(len(later))
    return split


def _join_moved(turns: list[Message], traits: Traits) -> list[Message]:
    joined: list[Message] = []
    after_moved = False
    for turn in turns:
        moved = turn.pop(_MOVED, False)
        twice = joined and joined[-1]["role"] == turn["role"] == "user"
        if twice and (moved or after_moved) and not traits.takes_two_questions:
            joined[-1]["content"] += "\n\n" + turn["content"]
        else:
            joined.append(turn)
        after_moved = moved
    return joined


def _explain_tools(turns: list[Message], declarations: list[Json], traits: Traits) -> None:
    notes = [] if traits.lists_tools else [convention.tool_list(declarations)]
    if not (traits.has_own_calls or (traits.lists_tools and traits.explains_convention)):
        notes.append(convention.HOW_TO_CALL)
    # In the first message, since one of our own would replace the template's default instructions.
    turns[0]["content"] = "\n\n".join([*notes, turns[0]["content"]])
