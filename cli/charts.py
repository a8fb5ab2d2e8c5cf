"""`bench --plot`: speed, a round's time and acceptance, side by side."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from ..convert.output import staged
from ..formats.errors import DFlashError
from ..runtime.measure.bench_results import Benchmark, Comparison

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FORMATS = (".png", ".svg", ".pdf")
_PLAIN, _DRAFTED, _REST = "#8c8c8c", "#0072b2", "#e69f00"


def check_plot(path: Path, force: bool) -> None:
    """Refuse now what would otherwise fail after minutes of measuring."""
    if find_spec("matplotlib") is None:
        fix = "Install it with `pip install 'dflash-gguf[plot]'`."
        raise DFlashError("--plot", "it needs matplotlib", fix)
    if path.suffix.lower() not in _FORMATS:
        raise DFlashError(path, "its format is unknown", f"End it in {', '.join(_FORMATS)}.")
    if not os.access(path.parent, os.W_OK):
        raise DFlashError(path, "its folder is missing or read-only", "Choose another --plot.")
    if os.path.lexists(path) and not (force and path.is_file()):
        raise DFlashError(path, "it already exists", "Choose another --plot, or pass --force.")


def write_plot(result: Benchmark, path: Path, force: bool) -> None:
    """Draw a row of three charts for each comparison."""
    from matplotlib.figure import Figure

    rows = len(result.comparisons)
    figure = Figure(figsize=(12, 0.4 + 3.4 * rows), layout="constrained")
    figure.suptitle(result.verdict, wrap=True)
    grid = figure.subplots(rows, 3, squeeze=False)
    for comparison, row in zip(result.comparisons, grid, strict=True):
        for draw, axes in zip((_speed, _round_time, _acceptance), row, strict=True):
            title = draw(axes, comparison)
            axes.set_title(f"{title}, {comparison.mode}" if comparison.mode else title)
            axes.spines[["top", "right"]].set_visible(False)
    with staged(path, force) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=150)


def _speed(axes: "Axes", comparison: Comparison) -> str:
    settings = comparison.settings
    colours = [_PLAIN if s.width == 1 else _DRAFTED for s in settings]
    speeds = [s.tokens_per_second for s in settings]
    bars = axes.bar([s.label for s in settings], speeds, color=colours)
    axes.bar_label(bars, [f"{s.speedup:.2f}x" for s in settings])
    axes.set(xlabel="width", ylabel="tokens a second", ylim=(0, 1.12 * max(speeds)))
    return "Speed"


def _round_time(axes: "Axes", comparison: Comparison) -> str:
    labels = [s.label for s in comparison.settings]
    bottom = [0.0] * len(labels)
    for part, colour in (("verify", _PLAIN), ("draft", _DRAFTED), ("rest", _REST)):
        times = [getattr(s, f"{part}_ms") for s in comparison.settings]
        axes.bar(labels, times, bottom=bottom, label=part, color=colour)
        bottom = [below + time for below, time in zip(bottom, times, strict=True)]
    axes.set(xlabel="width", ylabel="ms", ylim=(0, 1.2 * max(bottom) or 1))
    axes.legend(frameon=False, ncols=3, loc="upper left")
    return "A round's time"


def _acceptance(axes: "Axes", comparison: Comparison) -> str:
    chain = comparison.longest_chain
    positions = range(1, len(chain.acceptance) + 1)
    axes.bar(positions, [100 * share for share in chain.acceptance], color=_DRAFTED)
    axes.set(xlabel="guess", ylabel="% of rounds", ylim=(0, 100), xticks=positions)
    return f"Acceptance at width {chain.width}"
