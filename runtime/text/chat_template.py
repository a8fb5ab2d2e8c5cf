"""Turn messages into a prompt with a model's own Jinja template."""

import atexit
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...formats.errors import DFlashError, StrPath

_MESSAGE_FIX = 'Pass a list such as [{"role": "user", "content": "Hello"}].'
_TEMPLATE_FIX = "Write the prompt out in full and pass it raw (--raw), or use another model file."


@dataclass(frozen=True)
class ChatTemplate:
    """A template in Hugging Face's conventions. `subject` names its file in errors."""

    source: str
    subject: StrPath
    bos: str
    eos: str

    def render(
        self,
        messages: Sequence[Mapping[str, object]],
        options: Mapping[str, object] | None = None,
    ) -> str:
        """The prompt for the assistant's next turn. `options` become template variables."""
        _check_messages(messages)
        variables = {
            "bos_token": self.bos,
            "eos_token": self.eos,
            "add_generation_prompt": True,
            "tools": None,
            "documents": None,
            **_checked_options({} if options is None else options),
            "messages": [dict(message) for message in messages],
        }
        outcome, text = _worker.ask(json.dumps([self.source, variables]))
        if outcome == "refused":
            cause = f"its chat template refuses these messages: {text}"
            raise DFlashError(self.subject, cause, "Change the messages or the template options.")
        if outcome == "failed":
            raise DFlashError(self.subject, f"its chat template failed: {text}", _TEMPLATE_FIX)
        _check_data(self.subject, text, _TEMPLATE_FIX)
        return text


def _check_messages(messages: object) -> None:
    if isinstance(messages, str | bytes) or not isinstance(messages, Sequence) or not messages:
        raise DFlashError("messages", "expected a list of one or more messages", _MESSAGE_FIX)
    for index, message in enumerate(messages):
        subject = f"messages[{index}]"
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise DFlashError(subject, "expected a dict whose role is a string", _MESSAGE_FIX)
        content = message.get("content")
        if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
            raise DFlashError(subject, "its content is not a string", _MESSAGE_FIX)
        _check_data(subject, dict(message), _MESSAGE_FIX)


def _checked_options(options: object) -> dict[str, object]:
    subject, fix = "template options", 'Pass a dict such as {"enable_thinking": False}.'
    if not isinstance(options, Mapping) or not all(isinstance(name, str) for name in options):
        raise DFlashError(subject, "expected a dict with string keys", fix)
    if "messages" in options:
        raise DFlashError(subject, "an option cannot be named messages", fix)
    _check_data(subject, dict(options), fix)
    return dict(options)


def _check_data(subject: StrPath, value: object, fix: str) -> None:
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise DFlashError(subject, "the text is not valid Unicode", fix) from None
    except (TypeError, ValueError, RecursionError) as error:
        raise DFlashError(subject, f"expected plain JSON data ({error})", fix) from None


class _Worker:
    """The one template_worker process, started on first use and again whenever it has died."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Start with no process, as a forked child must: the running one is its parent's."""
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, request: str) -> tuple[str, str]:
        with self._lock:
            try:
                reply = self._exchange(request)
            except OSError as error:
                self.stop()
                return "failed", f"the process that renders it cannot run ({error})"
            except BaseException:
                # Else the next caller would read this caller's reply.
                self.stop()
                raise
            if reply.endswith(b"\n"):
                outcome, text = json.loads(reply)
                return outcome, text
            if (status := self.stop()) == -signal.SIGPROF:
                return "failed", "it takes too long"
            return "failed", f"the process that renders it ended with status {status}"

    def stop(self) -> int | None:
        """End the process, and return its exit status."""
        process, self._process = self._process, None
        if process is None:
            return None
        with contextlib.suppress(BrokenPipeError), process:
            process.kill()
        return process.returncode

    def _exchange(self, request: str) -> bytes:
        if self._process is None or self._process.poll() is not None:
            self.stop()
            self._process = subprocess.Popen(
                [sys.executable, "-S", "-P", Path(__file__).with_name("template_worker.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(str(p) for p in sys.path if p)},
                # Ctrl-C is the parent's to handle.
                start_new_session=True,
            )
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(request.encode() + b"\n")
        self._process.stdin.flush()
        return self._process.stdout.readline()


_worker = _Worker()
atexit.register(_worker.stop)
os.register_at_fork(after_in_child=_worker.forget)
