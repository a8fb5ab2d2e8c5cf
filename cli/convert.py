"""`dflash-gguf convert`."""

import signal
from typing import Any

import click

from ..convert import convert_model
from ..convert.launch import launch_command
from ..convert.model import DEFAULT_DIALECT, IO_MODES, WRITABLE_DIALECTS
from ..convert.types import DEFAULT_TYPE, RECIPES
from ..formats.errors import printable
from ..formats.overrides import CAUSAL_LAYERS, ROPE_LAYOUTS
from .terminal import console


def _layer_list(_ctx: click.Context, _param: click.Parameter, text: str | None) -> list[int] | None:
    if text is None:
        return None
    try:
        return [int(part) for part in text.strip("[] ").replace(",", " ").split()]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list such as 1,9,17") from None


@click.command(name="convert")
@click.argument("source")
@click.option("--target", help="The target: a GGUF, or a Llama or Qwen3 checkpoint.")
@click.option("-o", "--output", help="The file, or a folder for it.  [default: NAME-TYPE.gguf]")
@click.option(
    "--type",
    type=click.Choice(list(RECIPES), case_sensitive=False),
    help=f"The type of the matrices.  [default: {DEFAULT_TYPE}; a GGUF keeps its own]",
)
@click.option(
    "--dialect",
    type=click.Choice(WRITABLE_DIALECTS),
    default=DEFAULT_DIALECT,
    show_default=True,
    help="The engine that the file is for.",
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
@click.option("--block-size", type=int, metavar="N", help="The slots in a block.")
@click.option(
    "--sample-from-anchor/--no-sample-from-anchor",
    default=None,
    help="Whether the anchor's slot makes a guess too.",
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
@click.option("--force", is_flag=True, help="Replace an existing output.")
def command(source: str, **options: Any) -> None:
    """Write a draft, or a Llama or Qwen3 target, as a GGUF.

    SOURCE is a checkpoint folder, a Hugging Face id, or a draft GGUF to rewrite for another engine.
    The flags from --mask-token-id to --embedding-scale stand in place of the source's values.
    """
    from rich import progress
    from rich.filesize import decimal

    # Unwind as on Ctrl-C, so that the partial file goes too.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    click.get_current_context().call_on_close(lambda: signal.signal(signal.SIGTERM, previous))
    messages = console(stderr=True)
    columns = (progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn())
    bar = progress.Progress(
        *columns, console=messages, transient=True, disable=not messages.is_terminal
    )
    task = bar.add_task("")

    def advance(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()  # Not sooner: a download draws bars of its own.

    try:
        path = convert_model(source, progress=advance, **options)
    finally:
        if bar.live.is_started:
            bar.stop()
    click.echo(f"Wrote {printable(str(path))} ({decimal(path.stat().st_size)}). Run it with:")
    click.echo(printable(launch_command(path, options["target"])))
