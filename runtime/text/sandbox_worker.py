"""The child process that renders templates and tries grammars. A request or reply is a JSON line.

A template is a program from a model file. Jinja's sandbox keeps it from the system, but a single
expression can still run for ever or fill memory, and only the kernel can stop all of those.
A grammar can do the same to llguidance, or overflow its stack.
This file runs as a script, so it imports nothing from the package.
"""

import contextlib
import functools
import json
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_CPU_SECONDS = 2.0
_MEMORY_BYTES = 512 << 20
_CAUSE_LENGTH = 300
# Less than any thread of the parent has.
_STACK_BYTES = 1 << 20


class _Refusal(Exception):
    """The template's own verdict on the messages."""


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _refuse(reason: object) -> NoReturn:
    raise _Refusal(reason)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    # Jinja's own filter sorts keys and escapes HTML, which no model was trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=time.strftime)
    return environment.from_string(source)


def _render(source: str, variables: dict[str, object]) -> str:
    return _compile(source).render(variables)


def _try_template(source: str) -> str:
    _compile(source)
    return ""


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
    "render": _render,
    "compile": _try_template,
    "grammar": _try_grammar,
}


def _answer(request: bytes) -> tuple[str, str]:
    """The outcome, and the text or the cause."""
    try:
        task, *arguments = json.loads(request)
        text = _TASKS[task](*arguments)
    except _Refusal as refusal:
        return "refused", str(refusal)[:_CAUSE_LENGTH]
    except TemplateSyntaxError as error:
        return "failed", f"line {error.lineno}: {error.message}"[:_CAUSE_LENGTH]
    except MemoryError:
        return "failed", "it needs too much memory"
    except RecursionError:
        return "failed", "it nests too deeply"
    except Exception as error:
        return "failed", (str(error) or type(error).__name__)[:_CAUSE_LENGTH]
    if len(text) > 2**20 + 8 * len(request):
        return "failed", "it writes far more text than the messages hold"
    return "text", text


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
        # CPU time, so that a busy machine fails no honest template. The signal ends the process.
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
        print(json.dumps(_answer(request)), flush=True)


if __name__ == "__main__":
    _serve()
