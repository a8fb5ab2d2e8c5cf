"""Terminal output shared by the commands: results to stdout, everything else to stderr."""

import json

import click
from rich.console import Console


def console(*, stderr: bool = False) -> Console:
    """A console that never reads markup or emoji codes out of a model file's text."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_json(value: object) -> None:
    """Write one JSON document to stdout."""
    click.echo(json.dumps(value, indent=2, allow_nan=False))


def note(text: str) -> None:
    """A remark on stderr that stands back from the result."""
    click.secho(text, err=True, dim=True)
