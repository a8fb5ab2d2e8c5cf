"""The live probe's part of what `validate` prints."""

from rich.console import Console

from ..formats.weights import F16_MAX
from ..validate.probe_summary import ProbeSummary
from .tables import acceptance_chart, figures


def show_probe(out: Console, probe: ProbeSummary) -> None:
    """Print the acceptance, the settings that were tried, and the peaks."""
    out.print(
        f"\nProbe: {probe.tokens_per_round:.2f} tokens a round at width {probe.width}, "
        f"over {probe.tokens} tokens from {probe.prompts} prompts\n"
    )
    out.print(acceptance_chart(probe.acceptance))
    if not probe.trials:  # a small model has no settings, and reads no features
        return
    trials = figures("Also tried", "Nats a token", "Standard errors")
    for trial in probe.trials:
        cells = f"{trial.gain:+.2f}", f"{trial.significance:+.1f}"
        trials.add_row(trial.setting, *cells, style="bold red" if trial.better else None)
    peaks = figures("Largest value", "", "Of f16's range")
    for name, peak in (("features", probe.feature_peak), ("activations", probe.activation_peak)):
        cells = ("not finite", "") if peak is None else (f"{peak:,.0f}", f"{peak / F16_MAX:.1%}")
        peaks.add_row(name, *cells)
    for table in (trials, peaks):
        out.print()
        out.print(table)
