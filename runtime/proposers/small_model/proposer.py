"""Stepping a small model along each sequence's guesses."""

import math
import time
from dataclasses import dataclass, field

import numpy as np

from ....cython_ext.context import Context
from ....cython_ext.kernels import HeadRows
from ....validate.memory import AUTO_ROWS
from ...averages import UsualTime
from ...sequence import Sequence
from ...target.model import LanguageModel, Segment
from ...target.slot import Slot, shared_prefix
from ..correction import Correction, Logits, Scored
from ..protocol import CHOICES, DraftBudget, give_up_on
from ..shortlist import Shortlist
from ..stepwise import DraftChain, Stepwise
from .dense import DenseModel
from .text import DraftText

# The most tokens that a pass which guesses has to read. A longer backlog is read apart.
_STEP_ROWS = 4
# The least that it reads of a text, and the length from which a pass shows what reading costs.
_LEAST_READ = 24
# Reading may cost no more than this share of the tokens that the answer has room for.
_OF_ANSWER = 0.1


@dataclass
class _Twin:
    """The small model's side of one of the target's slots."""

    slot: Slot
    text: DraftText
    shortlist: Shortlist
    # Its logits after so many of the slot's tokens.
    scored: dict[int, Scored] = field(default_factory=dict)
    # The round in which it was last asked to guess, and the sequence's length then.
    asked_in: int = 0
    asked_at: int = 0
    # The target's logits that gave the anchor, if they are at hand.
    target_logits: Logits | None = None
    correction: Correction | None = None


class SmallModel(Stepwise):
    """It reads a text only once it is asked to guess, so it costs nothing while it does not pay.

    At a fixed width it reads all that fits, scores its whole head and is not corrected.
    """

    def __init__(
        self, model: DenseModel | LanguageModel, empty: DraftText, target: Context
    ) -> None:
        super().__init__()
        self.model, self._target = model, target
        self._all_ids = np.arange(len(empty.to_target), dtype=np.int32)
        self._twins = [self._new_twin(slot, empty.rewound(0)) for slot in model.slots]
        self._round = 0
        # For passes whose logits are not wanted.
        self._least_head = HeadRows(min(len(self._all_ids) // 16, 1) * 16)
        self._row_time = UsualTime()
        # The first pass also pages the weights in.
        for rows in (1, min(_LEAST_READ, model.size)):
            self._read(self._twins[0], [0] * rows)
            model.slots[0].clear()

    def accept(self, sequence: Sequence, rows: range) -> None:
        twin = self._twin(sequence)
        gave_anchor = sequence.cached + len(rows) == len(sequence.tokens) - 1
        wanted = gave_anchor and sequence.width == "auto"
        twin.target_logits = self._target.copy_logits(rows[-1]) if wanted else None

    def fork(self, source: Slot, slot: Slot) -> None:
        twin, other = self._twins[slot.index], self._twins[source.index]
        twin.text = other.text.rewound(len(slot.tokens))
        twin.slot.fork(other.slot, shared_prefix(other.slot.tokens, twin.text.tokens))

    def rewind(self, slot: Slot, length: int) -> int:
        old = self._twins[slot.index]
        twin = self._twins[slot.index] = self._new_twin(old.slot, old.text.rewound(length))
        # Or the time that it takes would tell a caller more of an earlier text than it may.
        twin.slot.rewind(shared_prefix(twin.slot.tokens, twin.text.tokens))
        return length

    def wipe(self) -> None:
        self.model.wipe()
        self._twins = [self._new_twin(twin.slot, twin.text.rewound(0)) for twin in self._twins]

    def catch_up(
        self, chains: list[DraftChain], budget: DraftBudget
    ) -> tuple[list[DraftChain], float]:
        self._round += 1
        for chain in chains:
            self._twin(chain.sequence).asked_in = self._round
        ready, seconds = [], 0.0
        for chain in chains:
            sequence, twin = chain.sequence, self._twin(chain.sequence)
            gained = sequence.tokens[twin.asked_at :]
            every_round = twin.asked_at and len(gained) <= AUTO_ROWS
            twin.asked_at, twin.correction = len(sequence.tokens), None
            twin.text.follow(sequence, self._allowance(chain, budget))
            # From all of the text, since what was not read is still likely to be said.
            twin.shortlist.add(twin.text.to_draft.take(gained).tolist())
            twin.slot.expect_rewind(len(twin.text.tokens))
            unread = self._unread(twin, twin.text.tokens)
            if len(unread) > _STEP_ROWS:
                # One chunk a round, so that other callers are not held up.
                taken = self._read(twin, unread[:-2][: self.model.chunk])
                seconds += taken if every_round else 0
            if len(twin.text.tokens) - len(twin.slot.tokens) <= _STEP_ROWS:
                ready.append(chain)
        return ready, seconds

    def step(self, chains: list[DraftChain]) -> bool:
        # A pass of two or three rows costs little more than one of one row.
        look_ahead = len(chains) == 1 and not self.model.weights.recurrent
        segments = {c: s for c in chains if (s := self._segment(c, look_ahead))}
        if segments:
            self._score(segments)
        if broken := [chain for chain in segments if not self._is_finite(chain)]:
            self.wipe()
            for chain in broken:
                give_up_on(chain.sequence, self.model.file.path)
        for chain in chains:
            chain.ended |= bool(broken)
            # Rows that were read ahead may give several guesses.
            while not chain.ended and self._guess(chain):
                pass
        return bool(segments)

    def _segment(self, chain: DraftChain, look_ahead: bool) -> Segment | None:
        """What the model has to read for the chain's next guess."""
        twin = self._twin(chain.sequence)
        wanted = twin.text.tokens + twin.text.spell(chain.path)
        if len(wanted) > self.model.size:
            chain.ended = True
            return None
        if not (unread := self._unread(twin, wanted)):
            return None
        if len(unread) > _STEP_ROWS:
            self._read(twin, unread[:-1][: self.model.chunk])
            return self._segment(chain, look_ahead)
        # The correction needs the logits before the anchor too.
        outputs = min(len(unread), 2) if chain.auto and not chain.path else 1
        ahead = twin.text.spell(chain.likely_ahead()) if look_ahead else []
        ahead = ahead[: min(_STEP_ROWS - 1, self.model.size - len(wanted))]
        return Segment(twin.slot, unread + ahead, outputs + len(ahead))

    def _score(self, segments: dict[DraftChain, Segment]) -> None:
        """Run one pass, and keep the logits of its outputs."""
        twins = [self._twin(chain.sequence) for chain in segments]
        head = None
        if all(c.auto and twin.shortlist.useful for c, twin in zip(segments, twins, strict=True)):
            extra = {token for twin in twins for token in twin.shortlist.extra}
            head = HeadRows(twins[0].shortlist.head_rows, extra)
        starts = self._run(list(segments.values()), head)
        for twin, segment, start in zip(twins, segments.values(), starts, strict=True):
            ids = twin.shortlist.ids(self._all_ids) if head else self._all_ids
            for back in range(segment.outputs):
                logits = self.model.context.copy_logits(start + len(segment.tokens) - 1 - back)
                twin.scored[len(twin.slot.tokens) - back] = Scored(ids, logits.take(ids))

    def _is_finite(self, chain: DraftChain) -> bool:
        rows = self._twin(chain.sequence).scored.values()
        return all(math.isfinite(row.logits.max()) for row in rows)

    def _guess(self, chain: DraftChain) -> bool:
        """Add to the chain, if the logits for that are at hand."""
        twin = self._twin(chain.sequence)
        text = twin.text
        wanted = text.tokens + text.spell(chain.path)
        scored = twin.scored.get(len(wanted))
        if scored is None or twin.slot.tokens[: len(wanted)] != wanted:
            return False
        if not chain.path:
            twin.correction = self._correction(twin, chain.sequence.tokens[-1])
        distance = len(wanted) - len(text.tokens)
        logits = twin.correction.apply(scored, distance) if twin.correction else scored.logits
        likeliest = self.model.compute.scans.likeliest(logits, CHOICES)
        text.offer(chain, [(int(scored.ids[index]), p) for index, p in likeliest])
        return True

    def _correction(self, twin: _Twin, anchor: int) -> Correction | None:
        text = twin.text
        before = twin.scored.get(len(text.tokens) - 1)
        # The two models must have been asked for the same token.
        if before is None or twin.target_logits is None or text.tokens[-1] != text.to_draft[anchor]:
            return None
        # Greedy decoding goes on past a NaN that does not win.
        if not math.isfinite(twin.target_logits.max()):
            return None
        return Correction(before, twin.target_logits, text.to_target, text.tokens[-1])

    def _unread(self, twin: _Twin, wanted: list[int]) -> list[int]:
        """Cut the slot back to `wanted`, and return what it lacks for the logits after that."""
        same = shared_prefix(twin.slot.tokens, wanted)
        if same == len(wanted) and same in twin.scored:
            return []
        kept = twin.slot.rewind(min(same, len(wanted) - 1))
        oldest = len(twin.text.tokens) - 1
        twin.scored = {at: row for at, row in twin.scored.items() if oldest <= at <= kept}
        return wanted[kept:]

    def _read(self, twin: _Twin, tokens: list[int]) -> float:
        """Run tokens whose logits are not wanted. Returns the seconds that it took."""
        started = time.perf_counter()
        self._run([Segment(twin.slot, tokens)], self._least_head)
        seconds = time.perf_counter() - started
        if len(tokens) >= _LEAST_READ:
            self._row_time.record(seconds / len(tokens))
        return seconds

    def _allowance(self, chain: DraftChain, budget: DraftBudget) -> int:
        """How many tokens of a backlog are worth reading."""
        if not chain.auto:
            return self.model.size
        worth = min(budget.reading, _OF_ANSWER * chain.sequence.room)
        price = budget.second * self._row_time.seconds
        return max(math.floor(worth / price) if price else 0, _LEAST_READ)

    def _run(self, segments: list[Segment], head: HeadRows | None) -> list[int]:
        """One pass. All slots share the cells, so those that do not guess now may lose theirs."""
        held = sum(len(slot.tokens) for slot in self.model.slots)
        excess = held + sum(len(segment.tokens) for segment in segments) - self.model.cells
        for twin in sorted(self._twins, key=lambda twin: twin.asked_in) if excess > 0 else ():
            if excess > 0 and twin.asked_in < self._round:
                excess -= len(twin.slot.tokens)
                twin.slot.clear()
                self._twins[twin.slot.index] = self._new_twin(twin.slot, twin.text.rewound(0))
        starts = self.model.run(segments, head)
        for segment in segments:
            segment.slot.append(segment.tokens)
        return starts

    def _new_twin(self, slot: Slot, text: DraftText) -> _Twin:
        return _Twin(slot, text, Shortlist(len(self._all_ids)))

    def _twin(self, sequence: Sequence) -> _Twin:
        assert sequence.slot
        return self._twins[sequence.slot.index]
