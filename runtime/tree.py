"""The guesses that one pass verifies."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Tree:
    """Node 0 is the anchor, and every node comes after its parent.

    The leading nodes form a chain, the trunk, whose last node has no children.
    """

    tokens: list[int]
    parents: list[int]
    # The trees before and after it may have other sizes.
    varying: bool = field(default=False, compare=False)

    @classmethod
    def chain(cls, tokens: Sequence[int], varying: bool = False) -> "Tree":
        """A tree that is all trunk."""
        return cls(list(tokens), list(range(-1, len(tokens) - 1)), varying)

    def child(self, node: int, token: int) -> int | None:
        """The child of `node` that guessed `token`."""
        for child in range(node + 1, len(self.tokens)):
            if self.parents[child] == node and self.tokens[child] == token:
                return child
        return None
