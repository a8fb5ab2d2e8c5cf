"""An ordinary small model as the draft: a pass for each guess, for as long as the next one pays."""

import math
import time
from collections import defaultdict
from dataclasses import dataclass, field

from ..averages import Average, UsualTime
from ..sequence import Sequence
from ..target.model import LanguageModel, Segment
from ..target.slot import Slot, shared_prefix
from .protocol import CHOICES, Choices, DraftBudget, Proposal, Proposer, give_up_on

# The most tokens that a chain's first pass reads. An older backlog is read apart.
_FIRST_PASS = 4


@dataclass
class _Chain:
    """One sequence's guesses so far."""

    sequence: Sequence
    slot: Slot
    # What the next pass reads.
    unread: list[int]
    path: tuple[int, ...] = ()
    path_probability: float = 1.0
    choices: dict[tuple[int, ...], Choices] = field(default_factory=dict)

    def after(self, path: tuple[int, ...]) -> Choices:
        return self.choices.get(path, [])


class SmallModel(Proposer):
    """It reads a text only once it is asked to guess, so it costs nothing while it does not pay."""

    def __init__(self, model: LanguageModel, vocab_size: int) -> None:
        self._model, self._vocab_size = model, vocab_size
        # For each slot, a length up to which its tokens are known to be the sequence's.
        self._agreed = [0] * len(model.slots)
        # Of a pass, by its number of chains.
        self._seconds: defaultdict[int, UsualTime] = defaultdict(UsualTime)
        # The chance that the model's next guess is right, before it has been made.
        self._typical = Average(0.7, weight=0.02)

    def propose(self, sequences: list[Sequence], budget: DraftBudget) -> Proposal:
        chains = growing = [chain for s in sequences if (chain := self._catch_up(s))]
        seconds, rows = 0.0, 0
        while growing:
            started = time.perf_counter()
            if not self._extend(growing, budget):
                return Proposal()
            seconds += self._seconds[len(growing)].record(time.perf_counter() - started)
            rows += len(growing)
            growing = self._worth_extending(growing, budget, rows)
        return Proposal({chain.sequence: chain.after for chain in chains}, seconds)

    def fork(self, source: Slot, slot: Slot) -> None:
        twin, length = self._model.slots[slot.index], self._agreed[source.index]
        twin.fork(self._model.slots[source.index], length)
        self._agreed[slot.index] = len(twin.tokens)

    def rewind(self, slot: Slot, length: int) -> int:
        # At once, since the other slots may need its cells.
        kept = self._model.slots[slot.index].rewind(length)
        self._agreed[slot.index] = min(self._agreed[slot.index], kept)
        return length

    def wipe(self) -> None:
        self._model.wipe()
        self._agreed = [0] * len(self._agreed)

    def _catch_up(self, sequence: Sequence) -> _Chain | None:
        """Drop the rejected guesses, and read on. None while a long backlog is left."""
        assert sequence.slot
        slot, text = self._model.slots[sequence.slot.index], sequence.tokens
        agreed = self._agreed[slot.index]
        slot.rewind(agreed + shared_prefix(slot.tokens[agreed:], text[agreed:-1]))
        # The target's vocabulary may have more padding.
        last = self._model.weights.vocab_size - 1
        unread = [min(token, last) for token in text[len(slot.tokens) :]]
        slot.expect_rewind(len(text))
        if len(unread) > _FIRST_PASS:
            # One chunk a round, so that other callers are not held up.
            backlog = unread[:-1][: self._model.chunk]
            self._model.run([Segment(slot, backlog)])
            slot.append(backlog)
            unread = unread[len(backlog) :]
        self._agreed[slot.index] = len(slot.tokens)
        return _Chain(sequence, slot, unread) if len(unread) <= _FIRST_PASS else None

    def _extend(self, chains: list[_Chain], budget: DraftBudget) -> bool:
        """Add a guess to each chain, in one pass. False if the model's output is not finite."""
        starts = self._model.run([Segment(c.slot, c.unread) for c in chains])
        for chain, start in zip(chains, starts, strict=True):
            row = start + len(chain.unread) - 1
            choices = self._model.context.likeliest(row, CHOICES, self._vocab_size)
            token, probability = choices[0]
            if not math.isfinite(probability):
                self.wipe()
                give_up_on(chain.sequence, self._model.file.path)
                return False
            chain.slot.append(chain.unread)
            chance = budget.chance(len(chain.path), probability)
            self._typical.record(chance)
            chain.choices[chain.path] = choices
            chain.path, chain.unread = (*chain.path, token), [token]
            chain.path_probability *= chance
        return True

    def _worth_extending(
        self, chains: list[_Chain], budget: DraftBudget, rows: int
    ) -> list[_Chain]:
        fixed: list[_Chain] = []
        hopeful: list[_Chain] = []
        gain = 0.0
        for chain in sorted(chains, key=lambda chain: -chain.path_probability):
            width, depth = chain.sequence.width, len(chain.path)
            if depth + 1 >= chain.sequence.room:
                continue
            if width != "auto":
                if depth + 1 < width:
                    fixed.append(chain)
                continue
            expected = chain.path_probability * self._typical.value
            if expected > (price := budget.row_price(rows + len(hopeful))):
                hopeful.append(chain)
                gain += expected - price
        cost = budget.second * self._seconds[len(hopeful)].seconds
        return fixed + hopeful if fixed or gain > cost else []
