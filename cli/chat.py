"""`dflash-gguf chat`."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from ..formats.errors import DFlashError
from ..runtime.results import Result
from .answer import answer, note, show_stats
from .inputs import STDIN, is_piped, read_input
from .options import (
    Flags,
    generation_options,
    opening_messages,
    request_arguments,
    setup_arguments,
)

if TYPE_CHECKING:
    from ..runtime.engine import Engine

Messages = list[dict[str, Any]]

_KEYS = "Ctrl-C stops an answer, /clear forgets the conversation, /exit or Ctrl-D leaves."


@click.command("chat")
@generation_options
def command(**flags: Any) -> None:
    """Hold a conversation.

    Each line is a message; a backslash at its end continues it. Ctrl-C stops an answer,
    /clear forgets the conversation, and /exit or Ctrl-D leaves.
    """
    options, piped = request_arguments(flags), is_piped() or sys.stdin is None
    lines = iter(read_input(STDIN).split("\n")) if piped else _typed_lines()

    from ..runtime.engine import Engine

    turns: Messages = []
    with Engine(flags["target"], flags["draft"], **setup_arguments(flags)) as engine:
        for message in _messages(lines):
            if message in ("/exit", "/quit"):
                break
            if message == "/clear":
                turns = []
                note("[conversation forgotten]")
                continue
            asked = [*turns, _next_turn(turns, message)]
            if _unanswered_calls(asked):
                turns = asked
                continue
            try:
                result, turns = _reply(engine, opening_messages(flags), asked, options)
            except DFlashError as error:
                # Someone at the keyboard can try another message; a script must hear of it.
                if piped or not error.subject.startswith(("prompt", "messages")):
                    raise
                click.echo(f"error: {error}", err=True)
                continue
            if piped and result.finish_reason == "cancelled":
                raise KeyboardInterrupt
            show_stats(result)
            if result.tool_calls:
                note("[give the result of each call as a message]")


def _unanswered_calls(turns: Messages) -> list[str]:
    answered = {turn.get("tool_call_id") for turn in turns}
    ids = (call["id"] for turn in turns for call in turn.get("tool_calls", ()))
    return [id for id in ids if id not in answered]


def _next_turn(turns: Messages, text: str) -> dict[str, Any]:
    if calls := _unanswered_calls(turns):
        return {"role": "tool", "tool_call_id": calls[0], "content": text}
    return {"role": "user", "content": text}


def _reply(
    engine: "Engine", opening: Messages, turns: Messages, options: Flags
) -> tuple[Result, Messages]:
    """The answer, and the turns to go on from: without the oldest, if they no longer fit."""
    kept = turns
    while True:
        try:
            result = answer(engine, [*opening, *kept], options, apart=True)
            break
        except DFlashError as error:
            questions = [index for index, turn in enumerate(kept) if turn["role"] == "user"]
            if error.subject != "prompt" or len(questions) == 1:
                raise
            # Half at once, since all that is left has to be read again.
            kept = kept[questions[max((len(questions) - 1) // 2, 1)] :]
    if dropped := len(turns) - len(kept):
        note(f"[the context was full, so the oldest {dropped} messages were forgotten]")
    return result, [*kept, result.message]


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # gives input() editing and history
    note(_KEYS)
    while True:
        # Line editing has to print its own prompt, and can only do so on stdout.
        editing = sys.stdout.isatty()
        click.echo("" if editing else "> ", err=True, nl=False)
        try:
            yield input("> " if editing else "")
        except UnicodeDecodeError:
            note("[that line is not in the terminal's encoding]")
        except EOFError:
            click.echo(err=True)
            return


def _messages(lines: Iterator[str]) -> Iterator[str]:
    for line in lines:
        while line.endswith("\\"):
            line = f"{line[:-1]}\n{next(lines, '')}"
        if message := line.strip():
            yield message
