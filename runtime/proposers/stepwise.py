"""The loop of a proposer that takes a pass for each guess, for as long as the next one pays."""

import math
import time
from abc import abstractmethod
from collections import defaultdict

from ...validate.memory import AUTO_ROWS
from ..averages import Average, UsualTime
from ..sequence import Sequence
from .protocol import Choices, DraftBudget, Proposal, Proposer

# Where the lookup has a guess, the draft is taken to mend this share of its misses.
_MENDED = 0.5
# Below this path probability, the lookup's guess is not worth a row in the draft's pass.
_WORTH_READING = 0.4
_MOST_AHEAD = 3


class DraftChain:
    """One sequence's guesses so far. It follows the path that the planner would take."""

    def __init__(self, sequence: Sequence, budget: DraftBudget) -> None:
        self.sequence = sequence
        self.path: tuple[int, ...] = ()
        # For each guess, the chance that it is right if those before it are.
        self.chances: list[float] = []
        self.ended = False
        # The chance that the next pass will show the last guess to be only the start of a token.
        self.unfinished = 0.0
        self._offered: dict[tuple[int, ...], Choices] = {}
        # A sequence of fixed width has none, and takes the draft's likeliest token.
        self._judge = budget.judges.get(sequence)
        width = AUTO_ROWS if sequence.width == "auto" else sequence.width
        self._most = min(width, sequence.room) - 1

    @property
    def auto(self) -> bool:
        """Whether its guesses have to pay."""
        return self._judge is not None

    @property
    def full(self) -> bool:
        """Whether a further guess would get no row."""
        return len(self.path) >= self._most

    def after(self, path: tuple[int, ...]) -> Choices:
        """Its `Guesses`."""
        return self._offered.get(path, [])

    def add(self, choices: Choices) -> int | None:
        """Offer these as the next guess, and return the token that the chain goes on with."""
        best = None
        if choices and not self.full:
            self._offered[self.path] = choices
            best = self._judge.best(self.path, choices) if self._judge else choices[0]
        if best is None:
            self.ended = True
            return None
        self.path += (best[0],)
        self.chances.append(best[1])
        return best[0]

    def retract(self) -> None:
        """Take the last guess back."""
        self.path = self.path[:-1]
        self.chances.pop()

    def copied(self, path: tuple[int, ...]) -> tuple[int, float] | None:
        """The guess after `path` that needs no draft, and its chance."""
        return self._judge.best(path, []) if self._judge else None

    def likely_ahead(self) -> tuple[int, ...]:
        """How the lookup would go on. A pass that reads these too may make several guesses."""
        ahead: tuple[int, ...] = ()
        probability = 1.0
        while len(ahead) < min(_MOST_AHEAD, self._most - len(self.path) - 1):
            token, chance = self.copied(self.path + ahead) or (0, 0.0)
            if (probability := probability * chance) < _WORTH_READING:
                break
            ahead += (token,)
        return ahead


class Stepwise(Proposer):
    """A subclass says how to catch up with a text, and how to make the next guess."""

    def __init__(self) -> None:
        # Of a pass, by its number of chains.
        self._seconds: defaultdict[int, UsualTime] = defaultdict(UsualTime)
        # The chance that a guess is right, before it has been made: in greedy text and in sampled.
        self._typical = [Average(0.7, weight=0.02) for _ in range(2)]

    @abstractmethod
    def catch_up(
        self, chains: list[DraftChain], budget: DraftBudget
    ) -> tuple[list[DraftChain], float]:
        """Those that are ready to guess, and the seconds of reading that each round would take."""

    @abstractmethod
    def step(self, chains: list[DraftChain]) -> bool:
        """Add to each chain, or end it. Returns whether that took a pass."""

    def propose(self, sequences: list[Sequence], budget: DraftBudget) -> Proposal:
        chains, seconds = self.catch_up([DraftChain(s, budget) for s in sequences], budget)
        growing = chains
        while growing:
            started = time.perf_counter()
            if self.step(growing):
                seconds += self._seconds[len(growing)].record(time.perf_counter() - started)
            rows = sum(len(chain.path) for chain in chains)
            growing = self._worth_extending([c for c in growing if not c.ended], budget, rows)
        for chain in chains:
            for chance in chain.chances if chain.auto else ():
                self._typical[chain.sequence.sampled].record(chance)
        return Proposal({chain.sequence: chain.after for chain in chains}, seconds)

    def _worth_extending(
        self, chains: list[DraftChain], budget: DraftBudget, rows: int
    ) -> list[DraftChain]:
        fixed = [
            chain for chain in chains if not chain.auto and (chain.unfinished or not chain.full)
        ]
        reached = {c: math.prod(c.chances) for c in chains if c.auto and not c.full}
        hopeful: list[DraftChain] = []
        gain = 0.0
        for chain in sorted(reached, key=reached.__getitem__, reverse=True):
            probability, price = reached[chain], budget.row_price(rows + len(hopeful))
            _, copied = chain.copied(chain.path) or (0, 0.0)
            drafted = max(
                self._typical[chain.sequence.sampled].value, copied + _MENDED * (1 - copied)
            )
            # What the lookup would win with the same row is not the draft's doing.
            won = max(probability * drafted - price, 0) - max(probability * copied - price, 0)
            if (won := won + probability * chain.unfinished) > 0:
                hopeful.append(chain)
                gain += won
        cost = budget.second * (self._seconds[len(hopeful)].seconds or self._seconds[1].seconds)
        return fixed + hopeful if fixed or gain > cost else []
