"""`dflash-gguf convert`."""

import signal
import warnings
from collections.abc import Callable, Collection
from itertools import chain
from pathlib import Path
from typing import Any

import click

from ..convert.conversion import (
    DEFAULT_DIALECT,
    IO_MODES,
    WRITABLE_DIALECTS,
    Conversion,
    write_files,
)
from ..convert.launch import launch_commands
from ..convert.types import DEFAULT_TYPE, RECIPES
from ..formats.checkpoint.overrides import CAUSAL_LAYERS, ROPE_LAYOUTS, Overrides
from ..formats.errors import DFlashWarning, printable
from .progress import progress_bar


class _Choices(click.Choice[str]):
    """One choice, or several joined by commas."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        choose = super().convert
        return [choose(part.strip(), param, ctx) for part in value.split(",")]


def _several(flag: str, choices: Collection[str], help: str) -> Callable[[Any], Any]:
    return click.option(
        f"--{flag}",
        f"{flag}s",
        type=_Choices(choices, case_sensitive=False),
        multiple=True,
        callback=lambda _ctx, _param, lists: list(dict.fromkeys(chain(*lists))),
        help=help,
    )


def _layer_list(_ctx: click.Context, _param: click.Parameter, text: str | None) -> list[int] | None:
    if text is None:
        return None
    try:
        return [int(part) for part in text.strip("[] ").replace(",", " ").split()]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list such as 1,9,17") from None


@click.command(name="convert", short_help="Write a draft or a target as GGUF.")
@click.argument("source")
@click.option(
    "-m", "--target", metavar="MODEL", help="The target: a GGUF, or a Llama or Qwen3 checkpoint."
)
@click.option("-o", "--output", help="The file, or a folder.  [default: NAME-TYPE.gguf]")
@_several(
    "type",
    RECIPES,
    f"The type of the matrices, or a list.  [default: {DEFAULT_TYPE}; a GGUF keeps its own]",
)
@_several(
    "dialect",
    WRITABLE_DIALECTS,
    f"The engine that the file is for, or a list.  [default: {DEFAULT_DIALECT}]",
)
@click.option(
    "--io",
    type=click.Choice(IO_MODES),
    help="Borrow the target's embedding and head, or copy them in.  [default: as the source]",
)
@click.option("--revision", help="The branch, tag or commit of a Hugging Face SOURCE.")
@click.option("--mask-token-id", type=int, help="The mask token.")
@click.option(
    "--target-layers",
    metavar="I,J,...",
    callback=_layer_list,
    help="The 0-based layer outputs that the draft reads.",
)
@click.option(
    "--after-final-norm/--no-after-final-norm",
    default=None,
    help="Whether the target's last layer is read after its final norm.",
)
@click.option("--block-size", type=int, metavar="N", help="The positions in a block.")
@click.option(
    "--sample-from-anchor/--no-sample-from-anchor",
    default=None,
    help="Whether the anchor's position makes a guess too.",
)
@click.option("--causal", type=click.Choice(CAUSAL_LAYERS), help="Which layers are causal.")
@click.option("--rope-theta", type=float, metavar="X", help="The RoPE base.")
@click.option("--rope-dims", type=int, metavar="N", help="How many of a head's values rotate.")
@click.option(
    "--rope-layout",
    type=click.Choice(ROPE_LAYOUTS),
    help="How the source's Q and K are ordered, if not in halves.",
)
@click.option("--embedding-scale", type=float, metavar="X", help="The factor on the embedding.")
@click.option("--allow-unsupported", is_flag=True, help="Write a draft that the engine refuses.")
@click.option(
    "--allow-unknown-keys",
    is_flag=True,
    help="Convert a draft although its dflash_config has keys that are not understood.",
)
@click.option("--force", is_flag=True, help="Replace an existing output.")
def command(
    source: str,
    target: str | None,
    output: str | None,
    types: list[str],
    dialects: list[str],
    io: str | None,
    revision: str | None,
    allow_unsupported: bool,
    allow_unknown_keys: bool,
    force: bool,
    **overrides: Any,
) -> None:
    """Write a draft, or a Llama or Qwen3 target, as a GGUF: one for each type and dialect.

    SOURCE is a checkpoint folder, a Hugging Face id, or a draft GGUF to rewrite for another engine.
    The flags from --mask-token-id to --embedding-scale stand in place of the source's values.
    Write a list with commas, or repeat its flag.
    """
    from rich.filesize import decimal

    # Unwind as on Ctrl-C, so that the partial file goes too.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    click.get_current_context().call_on_close(lambda: signal.signal(signal.SIGTERM, previous))
    # Each file would repeat the others' warnings.
    warnings.simplefilter("default", DFlashWarning)
    conversion = Conversion(
        source,
        target,
        types or [None],
        dialects or [DEFAULT_DIALECT],
        io,
        revision,
        Overrides(**overrides),
        allow_unsupported,
        allow_unknown_keys,
    )
    plans, paths = conversion.plan(), []
    try:
        with progress_bar("Converting") as progress:
            for path in write_files(plans, output, force, progress):
                paths.append(path)
    finally:
        # A weight may overflow one type alone, and the files before that one stay.
        for path in paths:
            click.echo(f"Wrote {printable(str(path))} ({decimal(path.stat().st_size)})")
    _show_commands(paths, target)


def _show_commands(paths: list[Path], target: str | None) -> None:
    """For each engine, the first file that it runs."""
    commands: dict[str, str] = {}
    for path in paths:
        for engine, line in launch_commands(path, target).items():
            commands.setdefault(engine, line)
    for place, (engine, line) in enumerate(commands.items()):
        click.echo(f"{'Or' if place else 'Run it'} with {engine}:\n{printable(line)}")
