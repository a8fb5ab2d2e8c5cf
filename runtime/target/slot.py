"""One text's part of a model's cache, and the ways to roll it back."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ...cython_ext.context import Context
from .tree import Tree

# A recurrent state, and how many of the text's tokens it has seen.
Checkpoint = tuple[NDArray[np.uint8], int]


class Slot:
    """Rolls back by dropping K/V cells.

    The text is libllama's sequence `ids[0]`. Each other id carries one branch of a tree, and shares
    the text's cells. A `pinned` slot always shares them with `ids[1]`: libllama would otherwise
    give the cells behind a sliding window to other sequences.
    """

    def __init__(self, context: Context, index: int, ids: range, pinned: bool = False) -> None:
        self.index = index
        self.tokens: list[int] = []
        # The length at which it saves its state, if it has any to save.
        self.checkpoint_at = 0
        self._context, self._ids, self._pinned = context, ids, pinned
        # How much of the text each of the other ids shares.
        self._shared = dict.fromkeys(ids[1:], 0)

    def sequence_ids(self, tree: Tree) -> Sequence[Sequence[int]]:
        """For each node, the ids of the branches that pass through it."""
        branches = tree.branches()
        if not any(branches):
            return [self._ids[:1]] * len(branches)
        for spare in self._ids[1 : max(branches) + 1]:
            self._share(spare)
        through = [{self._ids[branch]} for branch in branches]
        for node in range(len(branches) - 1, 0, -1):
            through[tree.parents[node]] |= through[node]
        return [sorted(ids) for ids in through]

    def expect_rewind(self, length: int) -> None:
        """Prepare for a `rewind` to `length` or beyond, which the text has yet to reach."""

    def expect_rollback(self, rows: int) -> None:
        """Prepare for a pass of `rows` rows, of which only the first is certain."""

    def append(self, tokens: list[int]) -> None:
        """Count `tokens`, which the last pass ran, as part of the text."""
        self.tokens += tokens
        if self._pinned:
            self._share(self._ids[1])

    def keep(self, tree: Tree, path: list[int]) -> None:
        """Of the last pass's `tree`, keep the nodes in `path`. If the cache cannot, it has less."""
        start, end = len(self.tokens), len(self.tokens) + len(path)
        branches, text = tree.branches(), self._ids[0]
        branch = branches[path[-1]]
        if len(path) < len(branches) and not self._context.truncate(text, start if branch else end):
            self._fall_back()
            return
        if branch:
            self._context.share(self._ids[branch], text, start, end)
        for spare in self._ids[1 : max(branches) + 1]:
            self._context.truncate(spare, start)
        self.append([tree.tokens[node] for node in path])

    def rewind(self, length: int) -> int:
        """Keep at most `length` tokens, and return how many the cache could keep."""
        if length < len(self.tokens):
            if length and self._context.truncate(self._ids[0], length):
                del self.tokens[length:]
                self._unshare(length)
            else:
                self.clear()
        return len(self.tokens)

    def clear(self) -> None:
        """Forget the text."""
        for sequence in self._ids:
            self._context.truncate(sequence, 0)
        self.tokens, self._shared = [], dict.fromkeys(self._shared, 0)

    def _fall_back(self) -> None:
        self.clear()

    def _share(self, spare: int) -> None:
        self._context.share(self._ids[0], spare, self._shared[spare], len(self.tokens))
        self._shared[spare] = len(self.tokens)

    def _unshare(self, length: int) -> None:
        for spare, shared in self._shared.items():
            if shared > length:
                self._context.truncate(spare, length)
                self._shared[spare] = length


class RecurrentSlot(Slot):
    """Rolls back a short pass by libllama's snapshots, and anything else by a checkpoint."""

    def __init__(self, context: Context, index: int) -> None:
        super().__init__(context, index, range(index, index + 1))
        self._checkpoint: Checkpoint | None = None
        self._before_pass: Checkpoint | None = None

    def expect_rewind(self, length: int) -> None:
        self.checkpoint_at = length

    def expect_rollback(self, rows: int) -> None:
        self._before_pass = self._save() if rows > self._context.snapshots + 1 else None

    def append(self, tokens: list[int]) -> None:
        super().append(tokens)
        self._before_pass = None
        if len(self.tokens) == self.checkpoint_at:
            self._checkpoint = self._save()

    def keep(self, tree: Tree, path: list[int]) -> None:
        if self._before_pass and len(path) < len(tree.tokens):
            self._fall_back()
        else:
            super().keep(tree, path)

    def rewind(self, length: int) -> int:
        if length < len(self.tokens):
            usable = self._checkpoint and self._checkpoint[1] <= length
            self._restore(self._checkpoint if usable else None)
        return len(self.tokens)

    def clear(self) -> None:
        super().clear()
        self._checkpoint = self._before_pass = None

    def _fall_back(self) -> None:
        self._restore(self._before_pass)

    def _save(self) -> Checkpoint:
        return self._context.save_recurrent(self.index), len(self.tokens)

    def _restore(self, checkpoint: Checkpoint | None) -> None:
        if checkpoint and checkpoint[1]:
            state, length = checkpoint
            self._context.restore_recurrent(self.index, state)
            if self._context.truncate(self.index, length):
                del self.tokens[length:]
                return
        self.clear()
