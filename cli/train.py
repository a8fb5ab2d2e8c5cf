"""`dflash-gguf train`."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from ..convert.launch import own_command
from ..formats.errors import StrPath, printable
from ..formats.hub.resolve import resolve_gguf
from ..formats.target.file import read_target
from ..train.options import TrainingArgs, TrainingProgress, TrainingResult
from .inputs import read_prompts
from .models import named_pair
from .options import (
    Flags,
    context_option,
    gpu_layers_option,
    lora_option,
    target_option,
    thinking_option,
    threads_option,
)
from .progress import progress_bar
from .terminal import note, print_json

# A line is printed for each such share of the budget, since new figures can be far apart.
_LINE_EVERY = 0.05
_ENOUGH_PROMPTS = 8


@click.command("train", short_help="Train a DFlash draft for a target.")
@target_option
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="DIR",
    help="The folder for the draft and its training.",
)
@click.option(
    "--prompts",
    metavar="FILE",
    help="JSON Lines, or a prompt a line.  [default: the target writes its own]",
)
@click.option(
    "--minutes",
    default=TrainingArgs.minutes,
    show_default=True,
    metavar="N",
    help="The whole time to spend, earlier runs in DIR included.",
)
@click.option("--from", "start", metavar="DRAFT", help="Tune this DFlash draft.")
@click.option(
    "--disk",
    default=TrainingArgs.disk,
    show_default=True,
    metavar="GIB",
    help="The most disk space that the recording may take.",
)
@click.option(
    "-n",
    "--max-tokens",
    default=TrainingArgs.max_tokens,
    show_default=True,
    metavar="N",
    help="The most tokens of each recorded answer.",
)
@click.option("--raw", is_flag=True, help="Use no chat template.")
@thinking_option
@context_option
@lora_option
@threads_option
@gpu_layers_option
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def command(target: str, output: str, prompts: str | None, as_json: bool, **options: Any) -> None:
    """Train a DFlash draft for a target, and measure whether it pays.

    The target answers prompts, and the draft learns to guess those answers. After an interruption
    the same command goes on where it was, and with more --minutes it trains further.
    """
    from ..train.training import require_torch, train_draft

    # What is wrong here should cost no download.
    TrainingArgs(target, output, **options)
    require_torch()
    given = None if prompts is None else read_prompts(prompts)
    gguf, _ = named_pair(target, None)
    with progress_bar("Training") as bar:
        result = train_draft(gguf, output, prompts=given, progress=_Lines(bar), **options)
    if as_json:
        print_json(asdict(result) | {"checkpoint": output, "draft": str(result.draft)})
    else:
        _show(result)
        click.echo(f"\nRun it with:\n{printable(_command(target, gguf, result.draft, options))}")


class _Lines:
    """Moves the bar, and prints a line for each new stage or figure, which a log keeps too."""

    def __init__(self, bar: Callable[[int, int], None]) -> None:
        self._bar = bar
        self._shown: object = None
        self._figure: float | None = None

    def __call__(self, now: TrainingProgress) -> None:
        part = now.seconds // (_LINE_EVERY * now.budget_seconds)
        if self._shown != (state := (now.stage, part, now.tokens_per_round)):
            self._shown = state
            self._bar(1, 1)
            line = f"{now.seconds / 60:5.1f} of {now.budget_seconds / 60:g} minutes, {now.stage}: "
            line += f"{now.recorded_tokens:,} tokens recorded"
            if now.tokens_per_round and now.tokens_per_round != self._figure:
                self._figure = now.tokens_per_round
                line += f", {now.tokens_per_round:.2f} tokens a round on held-out answers"
            note(line)
        self._bar(int(now.seconds), int(now.budget_seconds))


def _show(result: TrainingResult) -> None:
    began = result.start_tokens_per_round
    click.echo(
        f"\nWrote the checkpoint {printable(str(result.checkpoint))}. On held-out answers it gives "
        f"{result.tokens_per_round:.2f} tokens a round"
        + (f", where the draft that it started from gave {began:.2f}." if began else ".")
    )
    click.echo(
        f"In the engine, on {result.prompts} held-out prompts, decoding is {result.speedup:.2f} "
        f"times as fast as plain decoding ({result.worst_speedup:.2f} on the worst). "
        f"The lookup alone gives {result.lookup_speedup:.2f}."
    )
    if result.prompts < _ENOUGH_PROMPTS:
        click.echo("So few prompts give only a rough figure. `dflash-gguf bench` times more.")
    if result.pays:
        click.secho("The draft pays.", bold=True)
    else:
        click.secho("The draft does not clearly pay yet.", bold=True)
        click.echo("The same command with more --minutes trains it further.")


def _command(target: str, gguf: StrPath, draft: Path, options: Flags) -> str:
    """`run`, with the flags that make the target's text like that of the recording."""
    flags = [] if options["lora"] is None else [f"--lora={options['lora']}"]
    if options["raw"] or not read_target(resolve_gguf(gguf)).chat_template:
        flags.append("--raw")
    if options["thinking"] is not None:
        flags.append("--thinking" if options["thinking"] else "--no-thinking")
    return own_command(target, draft, flags)
