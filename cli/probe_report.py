"""The live probe's part of what `validate` prints."""

from dataclasses import replace
from pathlib import PurePath

from rich.console import Console

from ..formats.errors import printable
from ..formats.gguf.weights import F16_MAX
from ..validate.probe_summary import DraftComparison, ProbeSummary, Standing, Trial
from .tables import acceptance_chart, figures
from .terminal import console


def probe_headline(probe: ProbeSummary) -> str:
    """The figure that `--min-tokens-per-round` is held against."""
    return (
        f"Probe: {probe.tokens_per_round:.2f} tokens a round at width {probe.width}, "
        f"over {probe.tokens} tokens from {probe.prompts} prompts"
    )


def change_text(standing: Standing) -> str:
    """A draft against the first, with its error bar."""
    return f"{standing.change:+z.1%} ± {standing.margin:.1%}"


def show_comparison(comparison: DraftComparison) -> None:
    """Print each draft against the first."""
    out = console()
    out.print(
        f"On the same {comparison.answers} answers ({comparison.tokens:,} tokens), "
        "against the first, with paired 95% intervals:\n"
    )
    table = figures("Draft", "Tokens a round", "Change")
    table.add_column()
    table.columns[0].overflow = "fold"
    # A folder that they all share would only push their names onto a second line.
    shared = len({PurePath(standing.draft).parent for standing in comparison.drafts}) == 1
    for place, standing in enumerate(comparison.drafts):
        name = PurePath(standing.draft).name if shared else standing.draft
        against = (change_text(standing), standing.outcome) if place else ()
        table.add_row(printable(name), f"{standing.tokens_per_round:.3f}", *against)
    out.print(table)


def show_probe(out: Console, probe: ProbeSummary) -> None:
    """Print the acceptance, the settings that were tried, and the peaks."""
    out.print(f"\n{probe_headline(probe)}\n")
    out.print(acceptance_chart(probe.acceptance))
    if not probe.trials:  # a small model has no settings, and reads no features
        return
    trials = figures("Also tried", "Gain in nats", "Standard errors")
    for trial in _briefly(probe.trials):
        cells = f"{trial.gain:+z.2f}", f"{trial.significance:+z.1f}"
        trials.add_row(trial.setting, *cells, style="bold red" if trial.better else None)
    peaks = figures("Largest value", "", "Of f16's range")
    for name, peak in (("features", probe.feature_peak), ("activations", probe.activation_peak)):
        cells = ("not finite", "") if peak is None else (f"{peak:,.0f}", f"{peak / F16_MAX:.1%}")
        peaks.add_row(name, *cells)
    for table in (trials, peaks):
        out.print()
        out.print(table)


def _briefly(trials: list[Trial]) -> list[Trial]:
    """One row for the many mask tokens that did no better."""
    masks = [t for t in trials if t.setting.startswith("mask token") and not t.better]
    if len(masks) < 2:
        return trials
    best = max(masks, key=lambda trial: trial.gain)
    row = replace(best, setting=f"the best of {len(masks)} other mask tokens")
    return [*(trial for trial in trials if trial not in masks), row]
