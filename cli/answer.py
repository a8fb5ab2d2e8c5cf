"""Streaming one answer to the terminal."""

import json
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING

import click

from ..formats.errors import printable, warn
from ..runtime.options import Prompt, Request
from ..runtime.results import Chunk, Result
from ..validate.findings import fill_fix
from .options import Flags
from .progress import progress_bar
from .terminal import note

if TYPE_CHECKING:
    from ..runtime.engine_core import EngineCore


class _Output:
    """stdout or stderr. A terminal gets escapes for control characters, and others the text."""

    def __init__(self, *, err: bool) -> None:
        stream = sys.stderr if err else sys.stdout
        self.is_terminal = stream is not None and stream.isatty()
        self._err, self._line_open = err, False

    def write(self, text: str, style: Callable[[str], str] = str) -> None:
        if text:
            self._line_open = not text.endswith("\n")
            shown = style(printable(text, keep="\n\t")) if self.is_terminal else text
            # Without `color`, click would take the model's own escape sequences out.
            click.echo(shown, err=self._err, nl=False, color=True)

    def end_line(self) -> None:
        if self._line_open:
            self.write("\n")


class _Printer:
    """Writes to stdout and stderr by turns, and leaves no line of either open."""

    def __init__(self) -> None:
        self._stdout, self._stderr = _Output(err=False), _Output(err=True)

    def write(self, text: str, *, highlight: bool = False) -> None:
        if text:
            self._stderr.end_line()
            self._stdout.write(text, guessed if highlight else str)

    def write_parts(self, chunk: Chunk) -> None:
        if chunk.reasoning and self._stdout.is_terminal:
            self._stdout.end_line()
        self._stderr.write(chunk.reasoning, partial(click.style, dim=True))
        self.write(chunk.content)
        for call in chunk.tool_calls:
            self.close()
            self.write(json.dumps({"name": call.name, "arguments": call.arguments}) + "\n")

    def close(self) -> None:
        self._stderr.end_line()
        self._stdout.end_line()


def answer(
    engine: "EngineCore",
    prompt: Prompt,
    options: Flags,
    *,
    show: bool = True,
    colour: bool = False,
    apart: bool = False,
) -> Result:
    """Generate, printing the text as it comes. Ctrl-C ends it as `cancelled`.

    With `apart`, reasoning goes to stderr, and each tool call is a line of JSON.
    """
    from ..runtime.text.prompts import context_advice

    with (
        closing(_Printer()) as printer,
        _cancel_on_interrupt() as cancel,
        progress_bar("Reading the prompt") as progress,
    ):
        request = Request(prompt, **options, cancel=cancel, progress=progress)
        with closing(engine.stream(request)) as chunks:
            for chunk in chunks:
                if show and apart:
                    printer.write_parts(chunk)
                elif show:
                    printer.write(chunk.text, highlight=colour and chunk.from_draft)
    assert chunk.result is not None
    if chunk.result.finish_reason == "context":
        target = engine.target
        advice = context_advice(target, needed=target.size, wanted=2 * target.size)
        warn(f"the answer was cut off because the context is full; {advice}")
    return chunk.result


def probe_advice(target: str, draft: str | None) -> str:
    """Where to turn when a draft's guesses are wrong nearly every time."""
    names = {"target": target, "draft": draft or target}
    command = fill_fix("dflash-gguf validate {draft} --target {target} --probe", names)
    return printable(f"The draft keeps missing. To find out why, run: {command}")


def guessed(text: str) -> str:
    """`text` in the colour of accepted guesses."""
    return text if os.environ.get("NO_COLOR") else click.style(text, fg="green")


def show_stats(result: Result) -> None:
    """One line on stderr about an answer's speed."""
    stats = result.stats
    if stats.round_lengths:
        note(
            f"[{len(result.tokens)} tokens, {stats.decode_tokens_per_second:.1f} a second, "
            f"{stats.tokens_per_round:.2f} a round]"
        )


@contextmanager
def _cancel_on_interrupt() -> Iterator[threading.Event]:
    """Let the round finish, which keeps the caches. A second Ctrl-C interrupts as usual."""
    cancel = threading.Event()
    usual = signal.getsignal(signal.SIGINT)
    if usual is not signal.default_int_handler:
        yield cancel
        return

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, usual)
        cancel.set()

    signal.signal(signal.SIGINT, interrupt)
    try:
        yield cancel
    finally:
        signal.signal(signal.SIGINT, usual)
