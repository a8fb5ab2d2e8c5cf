"""The command group, and the mapping from failures to exit statuses."""

import errno
import importlib
import io
import os
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TextIO

import click

from ..formats.errors import DFlashError, DFlashWarning, printable, warn
from ..formats.install import NoRuntime, require_runtime

_LIGHT_COMMANDS = ("convert", "validate", "inspect")
COMMANDS = (*_LIGHT_COMMANDS, "run", "chat", "batch", "serve", "worker", "bench", "train", "demo")
EXIT_UNUSABLE = 2
EXIT_INTERRUPTED = 130
EXIT_BROKEN_PIPE = 141
_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EBADF)


class _Commands(click.Group):
    """Imports a command's module, which holds it as `command`, only when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f".{cmd_name}", __package__).command
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, arguments = super().resolve_command(ctx, args)
        if name and command and not {*arguments} & {*ctx.help_option_names}:
            if name not in _LIGHT_COMMANDS:
                require_runtime(name)
            _warn_of_repeats(command, arguments)
        return name, command, arguments

    def make_context(self, *arguments: Any, **options: Any) -> click.Context:
        with _exit_statuses():  # --help and --version print from here
            return super().make_context(*arguments, **options)

    def invoke(self, ctx: click.Context) -> object:
        if isinstance(sys.stdout, io.TextIOWrapper):
            # A model may write characters that the terminal's encoding lacks.
            sys.stdout.reconfigure(errors="backslashreplace")
        with _exit_statuses(), warnings.catch_warnings(action="always", category=DFlashWarning):
            warnings.showwarning = _show_warning
            return super().invoke(ctx)


def _warn_of_repeats(command: click.Command, arguments: list[str]) -> None:
    """click keeps the last value of a flag. That is no error, since wrappers override this way."""
    parser = command.make_parser(click.Context(command, resilient_parsing=True))
    for option, count in Counter(parser.parse_args(arguments.copy())[2]).items():
        if isinstance(option, click.Option) and count > 1 and not option.multiple:
            flags = "/".join([max(option.opts, key=len), *option.secondary_opts])
            if option.secondary_opts or not option.is_flag:
                warn(f"{flags} is given {count} times, and only the last counts")


@contextmanager
def _exit_statuses() -> Iterator[None]:
    try:
        yield
    except DFlashError as error:
        _leave(EXIT_UNUSABLE, f"error: {error}")
    except KeyboardInterrupt:
        _leave(EXIT_INTERRUPTED, "\ninterrupted")
    except BrokenPipeError:
        _discard(sys.stdout)
        raise click.exceptions.Exit(EXIT_BROKEN_PIPE) from None
    except OSError as error:
        cause = error.strerror or str(error)
        # Code that opens a file reports its own errors, so one with no name is about our output.
        if error.filename is None and error.errno in _WRITE_ERRORS:
            _discard(sys.stdout)
            failure = DFlashError("standard output", cause, "Check that it can be written.")
        else:
            fix = "Check the permissions, and the limits on memory and open files."
            failure = DFlashError(error.filename or "the system", cause, fix)
        _leave(EXIT_UNUSABLE, f"error: {failure}")


def _leave(status: int, message: str) -> NoReturn:
    try:
        click.echo(message, err=True)
    except OSError:
        _discard(sys.stderr)
    raise click.exceptions.Exit(status)


def _discard(stream: TextIO) -> None:
    """Python flushes a stream again on the way out, which would fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    click.echo(f"warning: {printable(str(message))}", err=True)


def _show_version(ctx: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        try:
            from ..runtime.about import describe_build
        except NoRuntime as error:
            click.echo(f"dflash-gguf {version('dflash-gguf')}\n{error}")
        else:
            click.echo(f"dflash-gguf {version('dflash-gguf')} {describe_build()}")
        ctx.exit()


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_show_version,
    help="Show the version, back ends and kernels.",
)
def main() -> None:
    """Run GGUF models faster with a draft, and train, convert and validate DFlash drafts."""
