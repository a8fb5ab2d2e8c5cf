"""The command group, and the mapping from failures to exit statuses."""

import importlib
import io
import os
import sys
import warnings

import click

from ..formats.errors import DFlashError, DFlashWarning, printable

COMMANDS = ("convert", "validate", "inspect", "run", "chat", "bench", "demo")
EXIT_UNUSABLE = 2
EXIT_INTERRUPTED = 130
EXIT_BROKEN_PIPE = 141


class _Commands(click.Group):
    """Imports a command's module, which holds it as `command`, only when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f".{cmd_name}", __package__).command
        return command

    def invoke(self, ctx: click.Context) -> object:
        if isinstance(sys.stdout, io.TextIOWrapper):
            # A model may write characters that the terminal's encoding lacks.
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            with warnings.catch_warnings(action="always", category=DFlashWarning):
                warnings.showwarning = _show_warning
                return super().invoke(ctx)
        except DFlashError as error:
            click.echo(f"error: {error}", err=True)
            ctx.exit(EXIT_UNUSABLE)
        except KeyboardInterrupt:
            click.echo("\ninterrupted", err=True)
            ctx.exit(EXIT_INTERRUPTED)
        except BrokenPipeError:
            # Python flushes stdout again on the way out.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(EXIT_BROKEN_PIPE)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    click.echo(f"warning: {printable(str(message))}", err=True)


def _show_version(ctx: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted:
        from ..runtime.about import describe_build

        try:
            click.echo(describe_build())
        except DFlashError as error:
            raise click.UsageError(str(error)) from error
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
    """Convert, validate and run DFlash drafts as GGUF."""
