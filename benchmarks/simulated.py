"""Strong drafts, simulated: an untrained one runs for its cost, with scripted guesses."""

import random

from dflash_gguf.formats.target.architectures import HEAD_STATE
from dflash_gguf.runtime.engine_core import EngineCore
from dflash_gguf.runtime.proposers.correction import Logits
from dflash_gguf.runtime.proposers.dflash.proposer import DFlash
from dflash_gguf.runtime.proposers.heads.cached import CachedHead
from dflash_gguf.runtime.proposers.protocol import Choices
from dflash_gguf.runtime.proposers.shortlist import Shortlist
from dflash_gguf.runtime.proposers.stepwise import DraftChain
from dflash_gguf.runtime.sequence import Sequence

BLOCK = 16
# The lower, the more often a slot is either nearly sure or quite unsure.
CONCENTRATION = 1.5
# How the probability that the first choice leaves is shared among the next three.
RUNNERS_UP = (0.4, 0.15, 0.07)


def hit_rate(tokens_per_round: float) -> float:
    """How often a slot must be right for a whole block to commit that many tokens."""
    rates = (step / 1000 for step in range(1000))
    return next(rate for rate in rates if sum(rate**n for n in range(BLOCK)) >= tokens_per_round)


class Simulated(DFlash):
    """A DFlash draft, whose block positions are right independently of each other."""

    def __init__(self, engine: EngineCore, tokens_per_round: float) -> None:
        scheduler = engine.scheduler
        real = scheduler.draft
        assert isinstance(real, DFlash)
        super().__init__(real.model, scheduler.target.context, scheduler.target.file.path)
        scheduler.draft, self._rate = self, hit_rate(tokens_per_round)
        # The answer that the target is going to give.
        self.answer: list[int] = []

    def guess_blocks(
        self, sequences: list[Sequence], width: int, choices: int, head_rows: int
    ) -> tuple[dict[Sequence, list[Choices]], float]:
        blocks, seconds = super().guess_blocks(sequences, width, choices, head_rows)
        for sequence, block in blocks.items():
            done = len(sequence.tokens) - sequence.prompt_length
            for depth, truth in enumerate(self.answer[done:][: len(block)]):
                rng = random.Random(hash((sequence.prompt_length, done, depth)))
                block[depth] = scripted_choices(truth, self._rate, rng)[:choices]
        return blocks, seconds


class SimulatedHead(CachedHead):
    """An untrained MTP head runs for its cost. `rates` has its hit rate at each depth."""

    def __init__(self, engine: EngineCore, rates: list[float]) -> None:
        scheduler = engine.scheduler
        real = scheduler.draft
        assert isinstance(real, CachedHead)
        super().__init__(real.file, real.contexts, scheduler.target, [HEAD_STATE])
        # The contexts may hold the real proposer's texts.
        self.wipe()
        scheduler.draft, self._rates = self, rates
        self.answer: list[int] = []

    def choices(self, chain: DraftChain, logits: Logits, shortlist: Shortlist | None) -> Choices:
        super().choices(chain, logits, shortlist)
        sequence, depth = chain.sequence, len(chain.path)
        done = len(sequence.tokens) - sequence.prompt_length
        rng = random.Random(hash((sequence.tokens[0], done, depth)))
        rate = self._rates[min(depth, len(self._rates) - 1)]
        return scripted_choices(self.answer[done + depth], rate, rng)


def scripted_choices(truth: int, rate: float, rng: random.Random) -> Choices:
    """Each is right as often as its probability says, and the first at `rate` on average."""
    first = rng.betavariate(CONCENTRATION * rate, CONCENTRATION * (1 - rate))
    chances = [first, *(min(first, share * (1 - first)) for share in RUNNERS_UP)]
    (right,) = rng.choices(range(5), [*chances, max(1 - sum(chances), 0)])
    return [(truth if i == right else truth ^ (i + 1), p) for i, p in enumerate(chances)]
