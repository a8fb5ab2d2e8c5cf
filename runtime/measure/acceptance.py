"""How deep into their guesses the rounds got."""

from collections.abc import Sequence

# Guesses accepted in a round, below which a draft is of no use.
NEXT_TO_NOTHING = 0.2


def acceptance_by_position(round_lengths: Sequence[int], guesses: int) -> list[float]:
    """The share of rounds that accepted one guess or more, two or more, and so on."""
    rounds = max(len(round_lengths), 1)
    return [sum(length > n for length in round_lengths) / rounds for n in range(1, guesses + 1)]
