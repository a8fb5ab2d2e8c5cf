"""Interleaved measurement. Machines drift, so only ratios taken side by side are reported."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from statistics import median
from typing import TypeVar

Name = TypeVar("Name", bound=Hashable)
Case = TypeVar("Case")


def interleave(
    contenders: Mapping[Name, Callable[[Case], float]], cases: Iterable[Case]
) -> dict[Name, list[float]]:
    """Run every contender on a case before any goes on to the next, in rotating order."""
    names = list(contenders)
    results: dict[Name, list[float]] = {name: [] for name in names}
    for turn, case in enumerate(cases):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            results[name].append(contenders[name](case))
    return results


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> float:
    """The median of the ratios, case by case."""
    return median(a / b for a, b in zip(numerators, denominators, strict=True))


def print_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    """A Markdown table, floats to three figures."""
    for row in chain([header, ["---"] * len(header)], rows):
        cells = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row)
        print("| " + " | ".join(cells) + " |", flush=True)
    print()


def bar_chart(
    path: Path, title: str, groups: Sequence[str], bars: Mapping[str, list[float]]
) -> None:
    """Grouped bars of speed ratios, with a line at 1."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(max(7.5, 0.4 * len(groups) * len(bars)), 3.4), layout="constrained")
    axes = figure.subplots()
    step = 0.8 / len(bars)
    for index, (name, heights) in enumerate(bars.items()):
        places = [group - 0.4 + step * (index + 0.5) for group in range(len(groups))]
        axes.bar_label(axes.bar(places, heights, step, label=name), fmt="%.2f", fontsize=8)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(groups)), groups)
    axes.set_title(title, fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=8)
    figure.savefig(path, dpi=110)
