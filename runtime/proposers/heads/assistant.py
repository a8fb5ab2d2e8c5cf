"""Gemma 4's assistant, which attends to the target's own cache."""

from weakref import WeakKeyDictionary

from ....cython_ext.head_context import HeadContext
from ....formats.target.head import HeadFile
from ...sequence import Sequence
from ...target.model import LanguageModel
from ..protocol import DraftBudget
from ..stepwise import DraftChain
from .base import HeadProposer, States


class Assistant(HeadProposer):
    """It has nothing to catch up on or to roll back, and needs only the target's latest state."""

    def __init__(
        self, file: HeadFile, contexts: list[HeadContext], target: LanguageModel, taps: list[int]
    ) -> None:
        super().__init__(file, contexts, target, taps)
        self._latest: WeakKeyDictionary[Sequence, States] = WeakKeyDictionary()

    def accept(self, sequence: Sequence, rows: range) -> None:
        self._latest[sequence] = self._target.context.features(rows[-1:], self._taps)

    def catch_up(
        self, chains: list[DraftChain], budget: DraftBudget
    ) -> tuple[list[DraftChain], float]:
        self._states = {chain: [self._latest[chain.sequence]] for chain in chains if not chain.full}
        return list(self._states), 0.0

    def place(self, chain: DraftChain, layer: int) -> int:
        """Every step is at the anchor's position."""
        return len(chain.sequence.tokens) - 1
