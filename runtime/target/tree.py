"""The rows that one text has in a pass."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Tree:
    """Node 0 follows the cached text, and every other node comes after its parent."""

    tokens: list[int]
    parents: list[int]

    @classmethod
    def chain(cls, tokens: Sequence[int]) -> "Tree":
        """A tree in which each token follows the one before it."""
        return cls(list(tokens), list(range(-1, len(tokens) - 1)))

    def child(self, node: int, token: int) -> int | None:
        """The child of `node` that guessed `token`."""
        for child in range(node + 1, len(self.tokens)):
            if self.parents[child] == node and self.tokens[child] == token:
                return child
        return None

    def depths(self) -> list[int]:
        """How many ancestors each node has."""
        depths = [0]
        for parent in self.parents[1:]:
            depths.append(depths[parent] + 1)
        return depths

    def branches(self) -> list[int]:
        """Each node's branch, counted from 0. A first child continues its parent's."""
        branches, continued, count = [0], set(), 1
        for parent in self.parents[1:]:
            if parent in continued:
                branches.append(count)
                count += 1
            else:
                branches.append(branches[parent])
                continued.add(parent)
        return branches
