"""Guesses that follow a script, since a draft with random weights is never right."""

import itertools
from dataclasses import dataclass, field

import numpy as np

from dflash_gguf.runtime.tree import Tree

from .targets import VOCAB
from .tokenizer import FIRST_MERGE


def some_tokens(count, seed=0):
    """A prompt for a generated target."""
    return np.random.default_rng(seed).integers(FIRST_MERGE, VOCAB, count).tolist()


def wrong(token, offset=1):
    return (token + offset) % VOCAB


@dataclass
class Chains:
    """Guesses `width - 1` tokens of `truth`, with a miss that moves through every slot in turn.

    The draft still runs, and what it would have guessed is kept in `guesses`.
    """

    truth: list[int]
    width: int = 8
    guesses: list = field(default_factory=list)

    def __post_init__(self):
        self.turns = itertools.count()

    def install(self, engine):
        """Plan the engine's later generations."""
        engine._planner = lambda *_: self
        return self

    def plan(self, text, behind, room, propose):
        self.guesses.append(propose(4, 1, None))
        ahead = self.truth[len(text) :][: min(room, self.width - 1)]
        return self.tree(text[-1], ahead, next(self.turns) % self.width)

    def tree(self, anchor, ahead, miss):
        return Tree.chain([anchor, *(wrong(t) if i == miss else t for i, t in enumerate(ahead))])

    def learn(self, path, tokens, rows, seconds):
        pass


class Forks(Chains):
    """Like `Chains`, but where the trunk misses, the second of two branches goes on rightly."""

    def tree(self, anchor, ahead, miss):
        trunk = super().tree(anchor, ahead, miss)
        if miss >= len(ahead):
            return trunk
        tokens, parents = [*trunk.tokens, wrong(ahead[miss], 2)], [*trunk.parents, miss]
        for step, token in enumerate(ahead[miss:][:3]):
            parents.append(len(tokens) - 1 if step else miss)
            tokens.append(token)
        return Tree(tokens, parents)
