"""Guesses that follow a script, since a draft with random weights is never right."""

import itertools
from dataclasses import dataclass, field

import numpy as np

from dflash_gguf.formats.target.memory import ExpertUse
from dflash_gguf.runtime.planning.planner import Planner
from dflash_gguf.runtime.planning.rows import verify_entries

from .engines import scheduler_of
from .targets import VOCAB
from .tokenizer import FIRST_MERGE


def some_tokens(count, seed=0):
    """A prompt for a generated target."""
    return np.random.default_rng(seed).integers(FIRST_MERGE, VOCAB, count).tolist()


DENSE = ExpertUse(chosen=1.0, of_pass=0.0)


class ScriptedPlanner(Planner):
    """Verifies what the latest script for a sequence's prompt says. Width 1 stays plain."""

    def __init__(self, limits, parallel):
        super().__init__(limits, parallel, DENSE)
        self.scripts = []

    def begin(self, running, lookup, has_draft):
        for sequence in running:
            # What the draft is asked for, which unlike `auto` does not depend on timing.
            sequence.width = 1 if sequence.width == 1 else 4
        return super().begin(running, lookup, has_draft)

    def allocate(self, plan, drafted):
        rows = {s: self.rows(s, drafted.guesses.get(s)) for s in plan.decoding}
        # The plan left room for narrower rounds than a script's.
        if plan.prompts and rows:
            room = self.limits.chunk - sum(len(entry.segment.tokens) for entry in plan.prompts)
            rows = {sequence: own[: room // len(rows)] for sequence, own in rows.items()}
        return verify_entries(rows, self.limits) + plan.prompts

    def rows(self, sequence, drafted):
        text = sequence.tokens
        script = next((s for s in self.scripts if s.truth[: len(text)] == text), self.scripts[0])
        if sequence.width == 1:
            return text[-1:]
        if drafted:
            script.guesses += drafted(())[:1]
        ahead = script.truth[len(text) :][: min(sequence.room, script.width - 1)]
        return [text[-1], *script.guess(ahead)]


@dataclass
class Chains:
    """Guesses `width - 1` tokens of `truth`, with a miss that moves through every slot in turn.

    The draft still runs, and its first guess of each round is kept in `guesses`.
    """

    truth: list[int]
    width: int = 8
    guesses: list = field(default_factory=list)

    def __post_init__(self):
        self.turns = itertools.count()

    def install(self, engine):
        """Plan the engine's later generations."""
        scheduler = scheduler_of(engine)
        if not isinstance(scheduler.planner, ScriptedPlanner):
            scheduler.planner = ScriptedPlanner(
                scheduler.planner.limits, len(scheduler.target.slots)
            )
        scheduler.planner.scripts.insert(0, self)
        return self

    def guess(self, ahead):
        miss = next(self.turns) % self.width
        return [(token + 1) % VOCAB if i == miss else token for i, token in enumerate(ahead)]
