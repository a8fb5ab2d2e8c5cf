"""What all heads share: a step takes a token and a state, and gives logits and the next state."""

import math
from abc import abstractmethod

import numpy as np
from numpy.typing import NDArray

from ....cython_ext.head_context import HeadContext
from ....cython_ext.kernels import HeadRows
from ....formats.target.head import HeadFile
from ...sequence import Sequence
from ...target.model import LanguageModel
from ...target.slot import Slot
from ..protocol import CHOICES, Choices, give_up_on
from ..shortlist import Shortlist
from ..stepwise import DraftChain, Stepwise

# Hidden states, one in each row.
States = NDArray[np.float32]


class HeadProposer(Stepwise):
    """It has a context for each trained layer. At a fixed width it scores the whole vocabulary."""

    def __init__(
        self, file: HeadFile, contexts: list[HeadContext], target: LanguageModel, taps: list[int]
    ) -> None:
        super().__init__()
        self.file, self.contexts, self._target, self._taps = file, contexts, target, taps
        # For each chain of this round: the state that goes with its anchor, and with each guess.
        self._states: dict[DraftChain, list[States]] = {}
        self._all_ids = np.arange(file.vocab_size, dtype=np.int32)
        self._shortlists = [Shortlist(file.vocab_size) for _ in target.slots]
        # Only our kernels can pick rows out, and a head that lists its tokens has few already.
        self._can_trim = target.compute.kernels is not None and not file.draft_vocab_size

    @abstractmethod
    def place(self, chain: DraftChain, layer: int) -> int:
        """Make `layer` ready for the chain's last token, and return that row's position."""

    def rewind(self, slot: Slot, length: int) -> int:
        self._shortlists[slot.index] = Shortlist(self.file.vocab_size)
        return length

    def step(self, chains: list[DraftChain]) -> bool:
        # Every step adds a guess to each chain that goes on, so all are equally long.
        layer = min(len(chains[0].path), len(self.contexts) - 1)
        context, shortlists = self.contexts[layer], [self.shortlist(chain) for chain in chains]
        head = None
        if all(shortlists):
            extra = {token for listed in shortlists if listed for token in listed.extra}
            head = HeadRows(self._shortlists[0].head_rows, extra)
        rows = [
            (slot_of(c.sequence).index, (c.path or c.sequence.tokens)[-1], self.place(c, layer))
            for c in chains
        ]
        states = context.step(rows, np.concatenate([self._states[c][-1] for c in chains]), head)
        broken = []
        for row, (chain, shortlist) in enumerate(zip(chains, shortlists, strict=True)):
            self._states[chain].append(states[row : row + 1])
            if choices := self.choices(chain, context.copy_logits(row), shortlist):
                chain.add(choices)
            else:
                broken.append(chain)
            # A head of several layers was not trained to guess further.
            chain.ended |= 0 < layer == len(self.contexts) - 1
        for chain in chains if broken else ():
            chain.ended = True
        if broken:
            self.wipe()
        for chain in broken:
            give_up_on(chain.sequence, self.file.path)
        return True

    def choices(
        self, chain: DraftChain, logits: NDArray[np.float32], shortlist: Shortlist | None
    ) -> Choices:
        """The likeliest of the tokens that were scored. Empty if the logits are not finite."""
        ids = shortlist.ids(self._all_ids) if shortlist else self._all_ids
        scored = logits.take(ids) if shortlist else logits
        likeliest = self._target.compute.scans.likeliest(scored, CHOICES)
        if not math.isfinite(likeliest[0][1]):
            return []
        return [(int(ids[index]), probability) for index, probability in likeliest]

    def shortlist(self, chain: DraftChain) -> Shortlist | None:
        """The chain's, if it is to be scored in place of the whole vocabulary."""
        if not (chain.auto and self._can_trim):
            return None
        shortlist = self._shortlists[slot_of(chain.sequence).index]
        shortlist.follow(chain.sequence.tokens)
        return shortlist if shortlist.useful else None


def slot_of(sequence: Sequence) -> Slot:
    """That of a sequence which is running."""
    assert sequence.slot
    return sequence.slot
