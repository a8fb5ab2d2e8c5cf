"""A progress bar on stderr."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from .terminal import console

if TYPE_CHECKING:
    from rich.progress import Progress

_REDRAW_SECONDS = 0.1


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a function of the work done and its total. The bar shows only while some is left."""
    messages = console(stderr=True)
    bar: Progress | None = None
    drawn = 0.0

    def advance(done: int, total: int) -> None:
        nonlocal bar, drawn
        if done >= total:
            hide()
        elif messages.is_interactive and time.monotonic() > drawn + _REDRAW_SECONDS:
            if bar is None:
                from rich.progress import Progress

                # No drawing thread: it would take turns from the threads that are being timed.
                bar = Progress(
                    console=messages, transient=True, auto_refresh=False, redirect_stdout=False
                )
                bar.add_task(label, total=total)
                bar.start()
            bar.update(bar.task_ids[0], completed=done, total=total, refresh=True)
            drawn = time.monotonic()

    def hide() -> None:
        nonlocal bar
        if bar:
            bar.stop()
        bar = None

    try:
        yield advance
    finally:
        hide()
