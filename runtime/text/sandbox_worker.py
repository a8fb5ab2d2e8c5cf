"""The child process that runs the chat layer and tries grammars. A request or reply is a JSON line.

A template is a program from a model file. A single expression can run for ever, fill memory or
overflow the stack, and only the kernel can stop all of those. The parser that is derived from a
template can do the same, and so can a grammar in llguidance.
"""

import contextlib
import functools
import json
import re
import resource
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from ...cython_ext.chat import Session, Template

_MEMORY_BYTES = 512 << 20
_CAUSE_LENGTH = 300
# Less than any thread of the parent has.
_STACK_BYTES = 1 << 20
# What the chat layer puts before the text of a template's `raise_exception`.
_REFUSAL = "Jinja Exception: "

_template = functools.lru_cache(maxsize=8)(Template)


@functools.lru_cache(maxsize=16)
def _session(source: str, bos: str, eos: str, request: str) -> Session:
    return Session(_template(source, bos, eos), request)


def _capabilities(source: str, bos: str, eos: str) -> str:
    return _template(source, bos, eos).capabilities().decode()


def _render(source: str, bos: str, eos: str, request: str) -> str:
    text = Session(_template(source, bos, eos), request).describe(with_parser=False)
    if len(text) > 2**20 + 8 * len(request):
        raise RuntimeError("it writes far more text than the messages hold")
    return text.decode()


def _describe(source: str, bos: str, eos: str, request: str) -> str:
    return _session(source, bos, eos, request).describe(with_parser=True).decode()


def _parse(source: str, bos: str, eos: str, request: str, text: str, complete: bool) -> str:
    return _session(source, bos, eos, request).parse(text, complete).decode()


def _try_grammar(lark: str) -> str:
    """Only whether this process survives counts. The parent finds the grammar's faults itself."""
    from llguidance import LLMatcher, LLTokenizer

    def first_mask() -> None:
        LLMatcher(LLTokenizer("byte"), lark, log_level=0).compute_bitmask()

    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=first_mask)
    thread.start()
    thread.join()
    return ""


_TASKS: dict[str, Callable[..., str]] = {
    "capabilities": _capabilities,
    "render": _render,
    "describe": _describe,
    "parse": _parse,
    "grammar": _try_grammar,
}


def _answer(request: bytes) -> tuple[str, str]:
    """The outcome, and the text or the cause."""
    try:
        seconds, task, *arguments = json.loads(request)
        # CPU time, so that a busy machine fails no honest template. The signal ends the process.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        return "text", _TASKS[task](*arguments)
    except MemoryError:
        return "failed", "it needs too much memory"
    except Exception as error:
        return _verdict(str(error) or type(error).__name__)


def _verdict(message: str) -> tuple[str, str]:
    """The chat layer's errors quote the template over several lines, and end with the cause."""
    if _REFUSAL in message:
        return "refused", message.rpartition(_REFUSAL)[2][:_CAUSE_LENGTH]
    place = re.search(r"line \d+", message)
    cause = message.rpartition("Error: ")[2].strip().partition("\n")[0]
    return "failed", (f"{place[0]}: {cause}" if place else cause)[:_CAUSE_LENGTH]


def _serve() -> None:
    # A lower limit may be in force already, and macOS has neither the file nor this limit.
    with contextlib.suppress(ValueError, OSError):
        # On top of what is mapped now: a preloaded allocator may have reserved terabytes.
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        limit = pages * resource.getpagesize() + _MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    for request in sys.stdin.buffer:
        print(json.dumps(_answer(request)), flush=True)


if __name__ == "__main__":
    _serve()
