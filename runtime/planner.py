"""What each round verifies: a fixed chain, or whatever gives the most tokens a second."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from .calibration import Calibration
from .costs import PassCosts
from .draft_policy import BlockChoice, Gate
from .draft_state import Guesses
from .lookup import Lookup
from .options import MAX_WIDTH
from .search import Budget, Node, arrange, grow
from .shortlist import Shortlist
from .tree import Tree

AUTO_ROWS = 16
_CHOICES = 4
_PLAIN_ROUND_EVERY = 128
# A lookup that expects this many tokens leaves the draft less to add, which is learnt apart.
_STRONG_LOOKUP = 2.0
# Among plain passes, a wider one makes libllama rebuild its graph twice. It has to win this many
# tokens, and a match shorter than this is not worth a search.
_WAKING_GAIN = 0.5
_WAKING_MATCH = 2


class Propose(Protocol):
    """Runs the draft after the text. Gives no guesses once the draft has failed."""

    def __call__(self, width: int, choices: int, shortlist: Shortlist | None) -> Guesses: ...


class Planner(Protocol):
    """Serves one generation."""

    def plan(self, text: list[int], behind: int, room: int, propose: Propose) -> Tree:
        """Guess at most `room` tokens after `text`, whose anchor follows `behind` uncached ones."""

    def learn(self, path: list[int], tokens: list[int], rows: int, seconds: float) -> None:
        """The pass over `rows` rows accepted the nodes in `path`, and chose `tokens` after them."""


@dataclass(frozen=True)
class FixedWidth:
    """The plain algorithm: a block of `width` slots, the full head, and one chain."""

    width: int

    def plan(self, text: list[int], behind: int, room: int, propose: Propose) -> Tree:
        width = min(self.width, room + 1)
        guesses = propose(width, 1, None) if width > 1 else []
        return Tree.chain([text[-1], *(slot[0][0] for slot in guesses[: width - 1])])

    def learn(self, path: list[int], tokens: list[int], rows: int, seconds: float) -> None:
        pass


@dataclass
class Experience:
    """What an engine has learnt of its machine and its draft. Time counts in passes of one row."""

    blocks: BlockChoice
    leaves: int
    vocab_size: int
    # Whether the draft can score part of its head.
    trims: bool
    costs: PassCosts = field(default_factory=lambda: PassCosts(AUTO_ROWS))
    calibration: Calibration = field(default_factory=Calibration)
    gates: tuple[Gate, Gate] = field(default_factory=lambda: (Gate(), Gate()))
    # Trees start small, and each accepted guess allows a larger one.
    nodes: int = 3
    # Running means of a round's expected tokens and of its time.
    tokens: float = 1.0
    time: float = 1.0

    @property
    def rate(self) -> float:
        """The tokens that a unit of time is worth: never less than plain decoding makes."""
        return max(self.tokens / self.time, 1.0)


class AutoWidth:
    """Maximises each round's expected tokens less the tokens that its time is worth."""

    def __init__(
        self,
        experience: Experience,
        prompt: list[int],
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._known, self._clock = experience, clock
        self._lookup = Lookup()
        self._shortlist = Shortlist(experience.vocab_size)
        self._nodes: list[Node] = []
        self._drafting = 0.0
        self._follow(prompt)

    def plan(self, text: list[int], behind: int, room: int, propose: Propose) -> Tree:
        known = self._known
        self._follow(text[len(self._lookup.text) :])
        self._nodes, self._drafting = [], 0.0
        # Every cost is measured against a plain pass, so one is timed now and then.
        if known.costs.passes % _PLAIN_ROUND_EVERY == 1 or not room or behind + 1 >= AUTO_ROWS:
            return Tree.chain(text[-1:], varying=True)
        weak = known.gates[0]
        if weak.idle and self._lookup.find_end()[1] < _WAKING_MATCH and weak.waits():
            return Tree.chain(text[-1:], varying=True)
        rate, size = known.rate, min(room + 1, known.nodes)
        prices = [rate * cost for cost in known.costs.relative[behind : behind + size + 1]]
        budget = Budget(prices, known.leaves, room)
        nodes, value = grow([], self._lookup, known.calibration, budget)
        gate = known.gates[sum(node.reach for node in nodes) > _STRONG_LOOKUP]
        if not gate.waits():
            nodes, drafted_value = self._draft(propose, budget, rate)
            gate.record(drafted_value - value)
            value = drafted_value + rate * self._drafting
        if weak.idle and value - (1 - prices[1]) < _WAKING_GAIN:
            nodes = nodes[:1]
        self._nodes, tree = arrange(nodes)
        return tree

    def learn(self, path: list[int], tokens: list[int], rows: int, seconds: float) -> None:
        known = self._known
        known.costs.record(rows, seconds)
        if not self._nodes:
            return
        for index, token in zip(path, tokens, strict=True):
            for guess, kind, claim in self._nodes[index].candidates:
                known.calibration.record(kind, claim, guess == token)
        known.nodes = min(known.nodes + len(path) - 1, AUTO_ROWS)
        known.tokens += 0.05 * (sum(node.reach for node in self._nodes) - known.tokens)
        known.time += 0.05 * (known.costs.relative[rows] + self._drafting - known.time)

    def _draft(self, propose: Propose, budget: Budget, rate: float) -> tuple[list[Node], float]:
        known, started = self._known, self._clock()
        width = known.blocks.choose(rate)
        trimmed = known.trims and self._shortlist.useful
        guesses = propose(width, _CHOICES, self._shortlist if trimmed else None)
        nodes, value = grow(guesses, self._lookup, known.calibration, budget)
        if not known.costs.passes:
            return nodes, value
        earnings = [0.0] * (MAX_WIDTH + 1)
        for size, node in enumerate(nodes[1:], 1):
            earnings[node.depth] += node.reach - (budget.prices[size + 1] - budget.prices[size])
        known.blocks.record(width, (self._clock() - started) / known.costs.one_row, earnings)
        self._drafting = known.blocks.costs[width]
        return nodes, value - rate * self._drafting

    def _follow(self, tokens: list[int]) -> None:
        self._lookup.add(tokens)
        self._shortlist.add(tokens)
