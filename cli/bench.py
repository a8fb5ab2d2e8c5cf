"""`dflash-gguf bench`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from ..formats.errors import printable
from ..formats.files import user_path
from ..formats.hub.model_ref import NO_DRAFT
from ..formats.prompts import UNNAMED_TASK, TaskPrompt, spread
from ..runtime.measure.bench_results import Benchmark, Comparison
from ..runtime.measure.sample_prompts import BUILT_IN, PROMPTS
from ..runtime.options import EngineConfig
from .answer import probe_advice
from .charts import check_plot, write_plot
from .inputs import read_prompts
from .models import named_pair
from .options import (
    draft_option,
    setup_arguments,
    setup_options,
    target_option,
    thinking_option,
    width,
)
from .progress import progress_bar
from .tables import acceptance_chart, figures
from .terminal import console, print_json


@click.command("bench", short_help="Measure what a draft and our kernels gain.")
@click.argument("given", metavar="[PROMPT]...", nargs=-1)
@target_option
@draft_option
@click.option(
    "--prompt-file", metavar="FILE", help="JSON Lines, or a prompt a line; - is standard input."
)
@click.option(
    "--prompts",
    "count",
    type=click.IntRange(1),
    metavar="N",
    help=f"How many prompts to measure.  [default: all, or {len(PROMPTS)} built-in ones]",
)
@click.option(
    "--width",
    "widths",
    type=width,
    metavar="auto|N",
    multiple=True,
    help="A width to measure. Repeatable.  [default: auto, and with a draft 2, 4, 8, 16]",
)
@click.option(
    "-n",
    "--max-tokens",
    default=96,
    show_default=True,
    metavar="N",
    help="The most tokens of each answer.",
)
@click.option("--raw", is_flag=True, help="Use no chat template.")
@click.option("--sampled", is_flag=True, help="Also measure at the sampling that serve uses.")
@thinking_option
@setup_options
@click.option("--json", "as_json", is_flag=True, help="Print the measurements as JSON.")
@click.option(
    "--plot", type=user_path, metavar="FILE", help="Draw charts into this .png, .svg or .pdf."
)
@click.option("--force", is_flag=True, help="Replace an existing plot.")
def command(
    given: tuple[str, ...],
    target: str,
    draft: str | None,
    prompt_file: str | None,
    count: int | None,
    as_json: bool,
    plot: Path | None,
    force: bool,
    **options: Any,
) -> None:
    """Measure whether a draft pays on this machine, and what our kernels gain.

    Plain decoding, guessing and ggml's kernels take turns on each PROMPT, or on built-in ones of
    six kinds. Without --draft the guesses are those of the target's MTP head, or the lookup's.
    """
    prompts = [TaskPrompt(UNNAMED_TASK, text) for text in given if text]
    prompts += [] if prompt_file is None else read_prompts(prompt_file)
    prompts = spread(prompts or BUILT_IN, count or len(prompts or PROMPTS))
    if plot:
        check_plot(plot, force)

    from ..runtime.measure.bench import benchmark
    from ..validate.checks import has_own_head

    EngineConfig(**setup_arguments(options))  # A wrong flag should cost no download.
    pair = named_pair(target, draft)
    with progress_bar("Measuring") as progress:
        result = benchmark(*pair, prompts, progress=progress, **options)
    if as_json:
        print_json(asdict(result))
    else:
        _show(result)
        if result.keeps_missing and (pair[1] != NO_DRAFT if draft else has_own_head(pair[0])):
            click.echo(probe_advice(target, draft))
    if plot:
        write_plot(result, plot, force)


def _show(result: Benchmark) -> None:
    out = console()
    prompts = f"{result.prompts} prompt{'s' * (result.prompts != 1)}"
    out.print(f"{prompts}, up to {result.max_tokens} tokens each, greedy unless it says sampling")
    for comparison in result.comparisons:
        if comparison.mode:
            out.print(f"\n{comparison.mode.capitalize()}", style="bold underline")
        _show_comparison(comparison, result.prompts)
    out.print(f"\n{result.verdict}", style="bold")


def _show_comparison(comparison: Comparison, prompts: int) -> None:
    speeds = figures("Width", "Tokens/s", "Speed-up", "By prompt", "Tokens a round", "Same text")
    answers = figures("Width", "Seconds", "Speed-up")
    times = figures("Width", "Rows", "Draft ms", "Verify ms", "Rest ms")
    for s in comparison.settings:
        extremes = f"{min(s.speedup_by_prompt):.2f} to {max(s.speedup_by_prompt):.2f}"
        cells = f"{s.speedup:.2f}", extremes, f"{s.tokens_per_round:.2f}"
        against_plain = () if s.width == 1 else (*cells, f"{s.same_text} of {prompts}")
        speeds.add_row(s.label, f"{s.tokens_per_second:.1f}", *against_plain)
        whole = () if s.width == 1 else (f"{s.answer_speedup:.2f}",)
        answers.add_row(s.label, f"{s.answer_seconds:.2f}", *whole)
        parts = (f"{ms:.2f}" for ms in (s.draft_ms, s.verify_ms, s.rest_ms))
        times.add_row(s.label, f"{s.rows_per_round:.1f}", *parts)
    drafted, chain = comparison.settings[1:], comparison.longest_chain
    tables = {"Speed": speeds, "A whole answer, with its prompt": answers}
    if len(chain.speedup_by_kind) > 1:
        kinds = figures("Kind", *(s.label for s in drafted))
        tables["Speed-up by kind of prompt: decoding / a whole answer"] = kinds
        for kind in chain.speedup_by_kind:
            both = ((s.speedup_by_kind, s.answer_speedup_by_kind) for s in drafted)
            ratios = (" / ".join(f"{by.get(kind, 0):.2f}" for by in two) for two in both)
            kinds.add_row(printable(kind), *ratios)
    tables["A round's time"] = times
    tables[f"Acceptance at width {chain.width}"] = acceptance_chart(chain.acceptance)
    out = console()
    for title, table in tables.items():
        out.print(f"\n{title}", style="bold")
        out.print(table)
    if gain := comparison.kernels_speedup:
        out.print(f"\nPlain decoding is {gain:.2f} times as fast on our kernels as on ggml's.")
