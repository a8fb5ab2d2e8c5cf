"""`dflash-gguf chat`."""

import sys
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from ..formats.errors import DFlashError
from ..runtime.options import Request
from .answer import answer, show_stats
from .inputs import STDIN, claims_stdin, is_piped, read_input
from .models import open_engine
from .options import Flags, file_flags, generation_options, opening_messages, request_arguments
from .terminal import note

if TYPE_CHECKING:
    from ..runtime.engine_core import EngineCore

Messages = list[dict[str, Any]]

_HELP = """\
Enter   sends the message; after a backslash, it starts a new line
Ctrl-C  stops an answer, or clears what you have typed
/clear  forgets the conversation
/exit   leaves, as Ctrl-D does
/help   shows this"""


@click.command("chat")
@generation_options()
def command(**flags: Any) -> None:
    """Hold a conversation.

    Type or paste a message, or /help. From a pipe, each line is a message, and a backslash at its
    end continues it.
    """
    piped = is_piped() or sys.stdin is None
    claims_stdin({"the messages": STDIN if piped else None} | file_flags(flags))
    options = request_arguments(flags)
    messages = _joined_lines(read_input(STDIN)) if piped else _typed_messages()
    with open_engine(flags) as engine:
        turns: Messages = []
        for message in filter(None, map(str.strip, messages)):
            if message in ("/exit", "/quit"):
                break
            if message == "/help":
                note(_HELP)
            elif message == "/clear":
                turns = []
                note("[conversation forgotten]")
            else:
                try:
                    asked = [*turns, _next_turn(turns, message)]
                    turns = _reply(engine, opening_messages(flags), asked, options, piped)
                except DFlashError as error:
                    # Someone at the keyboard can try another message; a script must hear of it.
                    if piped or not error.subject.startswith(("prompt", "messages")):
                        raise
                    click.echo(f"error: {error}", err=True)


def _unanswered_calls(turns: Messages) -> list[str]:
    answered = {turn.get("tool_call_id") for turn in turns}
    ids = (call["id"] for turn in turns for call in turn.get("tool_calls", ()))
    return [id for id in ids if id not in answered]


def _next_turn(turns: Messages, text: str) -> dict[str, Any]:
    if calls := _unanswered_calls(turns):
        return {"role": "tool", "tool_call_id": calls[0], "content": text}
    return {"role": "user", "content": text}


def _reply(
    engine: "EngineCore", opening: Messages, turns: Messages, options: Flags, piped: bool
) -> Messages:
    """Print the answer, once every call has its result. Returns the turns to go on from."""
    if _unanswered_calls(turns):
        return turns
    kept = _latest_turns(engine, opening, turns, options)
    result = answer(engine, [*opening, *kept], options, apart=True)
    if piped and result.finish_reason == "cancelled":
        raise KeyboardInterrupt
    show_stats(result)
    if dropped := len(turns) - len(kept):
        note(f"[the context was filling up, so the oldest {dropped} messages were forgotten]")
    if result.tool_calls:
        note("[give the result of each call as a message]")
    return [*kept, result.message]


def _latest_turns(
    engine: "EngineCore", opening: Messages, turns: Messages, options: Flags
) -> Messages:
    """As many as leave room for the answer, and at least the last question."""
    from ..runtime.text.job import full_prompt

    context = engine.target.size
    room = min(options.get("max_tokens") or context // 4, context // 2)
    while len(questions := [at for at, turn in enumerate(turns) if turn["role"] == "user"]) > 1:
        with warnings.catch_warnings(action="ignore"):  # the answer gives them
            _, tokens = full_prompt(engine.target, Request([*opening, *turns], **options))
        if len(tokens) + room <= context:
            break
        # Half at once, since all that is left has to be read again.
        turns = turns[questions[max((len(questions) - 1) // 2, 1)] :]
    return turns


def _typed_messages() -> Iterator[str]:
    from .keyboard import typed_messages

    note("Type or paste a message. /help lists the keys.")
    yield from typed_messages()


def _joined_lines(text: str) -> Iterator[str]:
    lines = iter(text.split("\n"))
    for line in lines:
        while line.endswith("\\"):
            line = f"{line[:-1]}\n{next(lines, '')}"
        yield line
