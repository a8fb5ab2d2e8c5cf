"""What the scheduler asks of anything that guesses."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from ...formats.errors import warn
from ..sequence import Sequence
from ..target.slot import Bytes, Slot

# Tokens with their probabilities, the likeliest first.
Choices = list[tuple[int, float]]
# Given the guesses so far after a sequence's anchor, what may come next.
Guesses = Callable[[tuple[int, ...]], Choices]
# Reads a file of the prompt cache, or gives None.
Read = Callable[[], Bytes | None]

# How many choices a draft offers for each token under `auto`. The lookup may favour one of them.
CHOICES = 4


class Judge(Protocol):
    """How the planner would take guesses for one sequence."""

    def chance(self, depth: int, probability: float) -> float:
        """That a guess is right, from its depth and its probability in the draft."""

    def best(self, path: tuple[int, ...], drafted: Choices) -> tuple[int, float] | None:
        """The guess after `path` and its chance, with the lookup's say and any constraint's."""


@dataclass(frozen=True)
class DraftBudget:
    """What time and rows are worth in this round, in tokens."""

    second: float
    # The price of one more row in the target's pass, of a second one, and so on.
    rows: list[float]
    # For each `auto` sequence.
    judges: Mapping[Sequence, Judge]
    # What the draft may spend on reading a text that it has not seen: what it should win back.
    reading: float = 0.0

    def row_price(self, taken: int) -> float:
        """The price of a further row once `taken` have been added: a whole token past the last."""
        return self.rows[taken] if taken < len(self.rows) else 1.0


# For guesses that need not pay: those of a fixed width, and those that cost nothing.
FREE = DraftBudget(0.0, [], {})


@dataclass(frozen=True)
class Proposal:
    """Guesses for those sequences that got any, and the seconds that such a call usually takes."""

    guesses: dict[Sequence, Guesses] = field(default_factory=dict)
    seconds: float = 0.0


class Proposer(Protocol):
    """One that keeps no cache of its own only has to `propose`."""

    # Whether it can go on from a recurrent target's stored state only with one of its own.
    saves_states: bool = False

    def propose(self, sequences: list[Sequence], budget: DraftBudget) -> Proposal:
        """Guess after each anchor. A sequence of fixed `width` gets that many rows, if it can."""

    def accept(self, sequence: Sequence, rows: range) -> None:
        """These rows of the target's last pass are about to be appended to the sequence's slot."""
        return

    def fork(self, source: Slot, slot: Slot) -> None:
        """`slot` now holds the start of the text in `source`. A `rewind` follows."""
        return

    def rewind(self, slot: Slot, length: int) -> int:
        """`slot` goes on with another text after `length` tokens.

        Returns the position from which this proposer has to see the target's rows.
        """
        return length

    def wipe(self) -> None:
        """Forget every text."""
        return

    def save_cells(self, slot: Slot, start: int, end: int) -> Bytes | None:
        """For the prompt cache: what it keeps of those positions. No later token may affect it."""
        return None

    def restore_cells(self, slot: Slot, start: int, tokens: list[int], read: Read) -> None:
        """It is offered each saved piece of the slot's text in turn. A `rewind` follows."""
        return

    def save_state(self, slot: Slot, length: int) -> Bytes | None:
        """What else it needs to go on from a recurrent target's state at `length`."""
        return None

    def restore_state(self, slot: Slot, length: int, state: Bytes) -> None:
        """This comes after the pieces."""
        return


def give_up_on(sequence: Sequence, draft: Path) -> None:
    """Go on without a draft whose output for `sequence` is not finite."""
    sequence.uses_draft = False
    warn(
        f"{draft}: its output is not finite, so this text goes on without it. "
        "Check it with `dflash-gguf validate --probe`; --cache-type f32 may help."
    )
