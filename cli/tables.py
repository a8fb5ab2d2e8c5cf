"""The tables that `bench`, `demo` and the probe have in common."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.table import Table

_BAR_CELLS = 30


def figures(label: str, *headers: str) -> "Table":
    """A table with one column of names, and figures to its right."""
    from rich.table import Column, Table

    columns = (Column(header, justify="right") for header in headers)
    return Table(label, *columns, box=None, pad_edge=False)


def acceptance_chart(shares: Sequence[float]) -> "Table":
    """A bar for each position, as long as the share of rounds that accepted it."""
    table = figures("Guess", "Accepted")
    table.add_column(style="green")
    for position, share in enumerate(shares, 1):
        table.add_row(str(position), f"{share:.0%}", "#" * round(share * _BAR_CELLS))
    return table
