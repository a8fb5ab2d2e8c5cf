"""Messages typed at a terminal, with editing and history."""

import sys
from collections.abc import Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.enums import DEFAULT_BUFFER
from prompt_toolkit.filters import has_focus
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

_BINDINGS = KeyBindings()


@_BINDINGS.add("enter", filter=has_focus(DEFAULT_BUFFER))
def _send_or_continue(event: KeyPressEvent) -> None:
    buffer = event.current_buffer
    if buffer.document.text_before_cursor.endswith("\\"):
        buffer.delete_before_cursor()
        buffer.insert_text("\n")
    else:
        buffer.validate_and_handle()


def typed_messages() -> Iterator[str]:
    """Each message until Ctrl-D. A pasted block stays in one, since only a typed Enter sends."""
    # Standard output is for the answers, and may be a file.
    # Only its default output knows a dumb terminal.
    output = None if sys.stdout.isatty() else create_output(always_prefer_tty=True)
    session: PromptSession[str] = PromptSession("> ", key_bindings=_BINDINGS, output=output)
    while True:
        try:
            message = session.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
        yield message
