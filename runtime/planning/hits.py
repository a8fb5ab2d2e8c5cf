"""How often a draft offers the target's next token, whether or not its guess gets a row."""

from dataclasses import dataclass

# The planner soon stops running a useless draft, so a few rounds have to do.
_LEAST_ROUNDS = 5
_LEAST_SHARE = 0.2


@dataclass
class Hits:
    """Over the life of an engine."""

    rounds: int = 0
    hits: int = 0

    def record(self, choices: list[tuple[int, float]], token: int) -> None:
        """Count the draft's choices for a round's first token."""
        self.rounds += 1
        self.hits += any(choice == token for choice, _ in choices)

    @property
    def keeps_missing(self) -> bool:
        """Whether it does worse than a sound draft is likely to."""
        return self.rounds >= _LEAST_ROUNDS and self.hits < _LEAST_SHARE * self.rounds
