"""`Scheduler`: one `step` moves every running sequence."""

import contextlib
import time
from collections import Counter
from dataclasses import dataclass

from ...formats.errors import warn
from ...formats.target.architectures import HEAD_COPIES_CELLS, OWN_CELLS
from ..checks import NATIVE_ERRORS, RUNNING_FIX, native_failure
from ..options import MAX_WIDTH, Width
from ..planning.hits import Hits
from ..planning.planner import Plan, Planner
from ..proposers.lookup import Lookup
from ..proposers.protocol import Proposal, Proposer
from ..sequence import Sequence
from ..target.model import LanguageModel
from ..target.slot import Slot
from ..text.job import Job
from .prompt_cache.cache import PromptCache
from .runner import run_batch
from .slots import SlotPool


@dataclass(frozen=True)
class RoundTime:
    """A step's seconds: in the draft, in the target's pass with sampling, and in all."""

    draft: float = 0.0
    verify: float = 0.0
    whole: float = 0.0
    rows: int = 0


class Scheduler:
    """Runs as many sequences at once as `target` allows. The rest wait their turn.

    Any thread may call `submit`. Everything else is for one thread at a time.
    """

    def __init__(self, target: LanguageModel, draft: Proposer | None, planner: Planner) -> None:
        self.target, self.draft, self.planner = target, draft, planner
        self.lookup: Proposer = Lookup()
        self.draft_hits = Hits()
        self.sequences: list[Sequence] = []
        # Set this to a list to have every step that reads no prompt timed.
        self.round_times: list[RoundTime] | None = None
        self.slots = SlotPool(target.slots, target.marks_message)
        self.prompt_cache: PromptCache | None = None
        self._caches_sound = True

    def submit(self, job: Job, width: Width, max_unread: float) -> Sequence:
        """Queue a sequence, which pauses while `max_unread` of its updates are unread."""
        target = self.target
        # Guesses would change the text of a target that is not causal.
        width = width if target.context.causal else 1
        sequence = Sequence(target.weights, job, width, target.size, max_unread)
        self.sequences.append(sequence)
        return sequence

    def step(self) -> bool:
        """Run one pass of the target, or return False if no sequence can run.

        After any exception, the next step starts afresh.
        """
        if not self._caches_sound:
            self._start_over()
        self._caches_sound = False
        running: list[Sequence] = []
        try:
            # Here, since the last step's tokens have now gone out, and no slot has been taken yet.
            if self.prompt_cache:
                self.prompt_cache.save()
            if running := self._admit():
                self._make_room()
                self._advance(running)
            self._caches_sound = True
        except NATIVE_ERRORS as error:
            self._isolate_failure(running or self.sequences.copy(), error)
        return bool(running)

    def save(self) -> None:
        """Give the prompt cache what the last step added, as the next step would."""
        if self.prompt_cache and self._caches_sound:
            # A draft may have to catch up for this, and that can fail or be interrupted.
            self._caches_sound = False
            with contextlib.suppress(*NATIVE_ERRORS):
                self.prompt_cache.save()
                self._caches_sound = True

    def distrust_caches(self) -> None:
        """Have the next step start afresh."""
        self._caches_sound = False

    def close(self) -> None:
        """Retire every sequence, finished or not, and write what the prompt cache lacks."""
        for sequence in self.sequences.copy():
            sequence.retire()
        if self.prompt_cache:
            self.prompt_cache.finish()
            self.save()

    def _advance(self, running: list[Sequence]) -> None:
        started = time.perf_counter()
        plan = self.planner.begin(running, self.lookup, self.draft is not None)
        drafting = time.perf_counter()
        drafted = self._propose(plan)
        drafting = time.perf_counter() - drafting
        batch = self.planner.allocate(plan, drafted)
        outcome = run_batch(self.target, self.draft, batch)
        self.planner.observe(plan, batch, outcome)
        for entry, verdict in zip(batch, outcome.verdicts, strict=True):
            if (guesses := drafted.guesses.get(entry.sequence)) and verdict.tokens:
                self.draft_hits.record(guesses(()), verdict.tokens[0])
            entry.sequence.commit(verdict.guessed, entry.guesses)
        if self.round_times is not None and not plan.prompts:
            rows = sum(len(entry.segment.tokens) for entry in batch)
            whole = time.perf_counter() - started
            self.round_times.append(RoundTime(drafting, outcome.seconds, whole, rows))

    def _propose(self, plan: Plan) -> Proposal:
        if not (self.draft and plan.to_draft):
            return Proposal()
        try:
            return self.draft.propose(plan.to_draft, plan.budget)
        except NATIVE_ERRORS as error:
            # Or a draft that always fails would have each text read again for every token.
            for sequence in plan.to_draft:
                sequence.uses_draft = False
            warn(f"{self.target.file.path}: its draft failed, and this text goes on alone: {error}")
            raise

    def _admit(self) -> list[Sequence]:
        """Give slots to waiting sequences, and return those that run in this step."""
        for finished in [sequence for sequence in self.sequences if sequence.finished]:
            finished.retire()
            self.sequences.remove(finished)
        holders = [sequence for sequence in self.sequences if sequence.slot]
        waiting = [s for s in self.sequences if not (s.slot or s.updates)]
        while sequence := self._next_in_line(waiting, holders):
            if len(holders) == self.target.parallel:
                displaced = next((holder for holder in holders if holder.paused), None)
                if displaced is None:
                    break
                displaced.slot = None
                holders.remove(displaced)
            self._assign_slot(sequence, holders)
            waiting.remove(sequence)
            holders.append(sequence)
        running = [sequence for sequence in holders if not sequence.paused]
        if suspects := [sequence for sequence in running if sequence.suspect]:
            # One that has begun goes on, since its cells could spoil the next one's trial.
            return [max(suspects, key=lambda sequence: sequence.cached)]
        return running

    def _next_in_line(self, waiting: list[Sequence], holders: list[Sequence]) -> Sequence | None:
        """The earliest of those whose request holds fewest slots. No request gets every slot."""
        held = Counter(holder.group for holder in holders)
        for sequence in sorted(waiting, key=lambda sequence: held[sequence.group]):
            has_its_share = held[sequence.group] >= max(self.target.parallel - 1, 1)
            if not has_its_share and not any(map(sequence.can_fork_after, holders)):
                return sequence
        return None

    def _assign_slot(self, sequence: Sequence, holders: list[Sequence]) -> None:
        busy = [holder.slot for holder in holders]
        seat = self.slots.take(sequence, busy)
        slot, source, shared = seat.slot, seat.source, seat.shared
        if source is not slot:
            slot.fork(source, shared)
            if self.draft:
                self.draft.fork(source, slot)
        self._rewind(sequence, slot, shared)
        self.slots.note_reuse(slot, source)
        sequence.slot = slot
        stored = self._restore(sequence, slot)
        slot.expect_rewind(*seat.partings, stored)
        kept = len(slot.tokens)
        if sequence.started:
            # It has to read its text again, so it keeps the slot for long enough to repay that.
            sequence.max_unread = max(sequence.max_unread, len(sequence.tokens) - kept)
        else:
            sequence.started, sequence.cached_tokens = time.perf_counter(), kept

    def _rewind(self, sequence: Sequence, slot: Slot, length: int) -> None:
        """To at most `length`, and further if the draft has to see more rows."""
        kept = slot.rewind(length)
        if self.draft:
            needed = self.draft.rewind(slot, kept)
            if sequence.uses_draft:
                slot.rewind(needed)

    def _restore(self, sequence: Sequence, slot: Slot) -> int:
        """Add what the prompt cache has beyond the slot's text. Returns how much it has."""
        if not self.prompt_cache:
            return 0
        stored = self.prompt_cache.follow(slot, sequence)
        if stored > len(slot.tokens):
            self._make_room()
            if self.prompt_cache.restore(slot, stored):
                self._rewind(sequence, slot, len(slot.tokens))
                self.slots.note_reuse(slot, slot)
        return stored

    def _make_room(self) -> None:
        """Give the seated texts cells to grow into for one more pass."""
        target = self.target
        wanted = {
            s.slot: min(len(s.tokens) + MAX_WIDTH, target.size) for s in self.sequences if s.slot
        }
        shares_cells = target.file.architecture not in OWN_CELLS | HEAD_COPIES_CELLS
        for slot in self.slots.cut_back(wanted, target.cells, shares_cells):
            if self.draft:
                self.draft.rewind(slot, len(slot.tokens))

    def _isolate_failure(self, running: list[Sequence], error: Exception) -> None:
        """A failure is a sequence's own only if it recurs when that runs alone on empty caches."""
        for sequence in running:
            if sequence.suspect:
                path = self.target.file.path
                sequence.error = native_failure(error, path, "running it", RUNNING_FIX)
            sequence.suspect = True

    def _start_over(self) -> None:
        """Empty the caches. Each sequence then reads its text again, and goes on."""
        self.target.wipe()
        if self.prompt_cache:
            self.prompt_cache.forget()
        if self.draft:
            self.draft.wipe()
        for sequence in self.sequences.copy():
            sequence.slot = None
            if len(sequence.tokens) > sequence.prompt_length:
                sequence.commit()
