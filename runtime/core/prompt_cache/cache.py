"""`PromptCache`: what is stored of each slot and when, and reading it back."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from ...proposers.protocol import Proposer
from ...sequence import Sequence
from ...target.model import LanguageModel
from ...target.slot import Bytes, RecurrentSlot, Slot
from ..slots import BLOCK
from .folder import Folder
from .names import Names
from .writer import Writer

# The kinds of file: a piece's K/V cells, and a recurrent state. The draft has its own of each.
_CELLS, _STATE = b"cells", b"state"
# A recurrent state is stored after every so many tokens, so an interrupted prompt is not all lost.
_STATE_EVERY = 4096


@dataclass(frozen=True)
class Identity:
    """Digests of all that the target's and the draft's caches depend on, apart from the text."""

    target: bytes
    draft: bytes


@dataclass
class _Text:
    """How much of the text in a slot has gone to the writer."""

    sequence: Sequence
    names: Names
    # Its files that exist already are replaced, and not only marked as used.
    rewrite: bool
    used: int = field(default_factory=time.time_ns)
    cells: int = 0
    states: set[int] = field(default_factory=set)


class PromptCache:
    """Each piece of a text is copied out once it is whole, so evicting a slot has nothing to wait
    for, and a turn writes only what it adds."""

    def __init__(
        self, folder: Folder, identity: Identity, target: LanguageModel, draft: Proposer | None
    ) -> None:
        self._files, self._identity = Writer(folder), identity
        self._draft = draft
        self._is_mark = functools.cache(target.marks_message)
        self._texts: dict[Slot, _Text] = {}

    @property
    def behind(self) -> bool:
        """Whether `save` has more to take, once every sequence has ended."""
        return bool(self._texts)

    def forget(self) -> None:
        """The slots' caches can no longer be trusted."""
        self._texts.clear()

    def follow(self, slot: Slot, sequence: Sequence) -> int:
        """`sequence` has taken `slot`. Returns how many of its tokens have their cells on disk."""
        self._texts.pop(slot, None)
        if not sequence.params.cache_prompt:
            return 0
        salt = sequence.params.cache_salt
        names = Names(self._identity.target, salt, sequence.tokens, self._is_mark)
        # After a failed pass, what is stored of it may be to blame.
        self._texts[slot] = _Text(sequence, names, rewrite=sequence.suspect)
        if sequence.suspect:
            return 0
        length, reached = len(sequence.tokens), 0
        for end in names.cuts(0, length):
            if not self._files.has(names.name(end, _CELLS)):
                length = end - 1
                break
            reached = end
        # The last piece of a prompt or of an answer ends anywhere.
        return self._last(names, reached, length, _CELLS)

    def restore(self, slot: Slot, stored: int) -> bool:
        """Extend `slot` by what it may reuse of those `stored` tokens. Returns whether it tried."""
        text, held = self._texts[slot], len(slot.tokens)
        sequence, names = text.sequence, text.names
        goal = min(stored, sequence.most_cached)
        if isinstance(slot, RecurrentSlot):
            goal = self._last_state(text, held, goal)
        if goal <= held:
            return False
        ends = [end for end in [*names.cuts(0, stored - 1), stored] if names.start_of(end) < goal]
        for end in (end for end in ends if end > held):
            if (cells := self._read(text, end, _CELLS)) is None:
                break
            start = names.start_of(end)
            slot.restore_cells(start, sequence.tokens[start:end], cells)
        goal = min(goal, len(slot.tokens))
        if isinstance(slot, RecurrentSlot):
            self._restore_state(slot, text, held, goal)
        else:
            slot.rewind(goal)
        if self._draft and sequence.uses_draft:
            self._restore_draft(self._draft, slot, text, ends)
        return True

    def save(self) -> None:
        """Hand the writer what the slots have gained. If it is busy, the rest has to wait."""
        for slot, text in list(self._texts.items()):
            finished = text.sequence.finished or text.sequence.retired
            if len(slot.tokens) >= BLOCK and not self._save(slot, text, finished):
                return
            if finished:
                del self._texts[slot]

    def finish(self) -> None:
        """Wait for the writer. A last `save` then writes all that is left."""
        self._files.finish()

    def _last(self, names: Names, least: int, most: int, *kinds: bytes) -> int:
        """The greatest length up to `most` that has files of all `kinds`, or else `least`."""
        for end in range(most, least, -1):
            if all(self._files.has(names.name(end, kind)) for kind in kinds):
                return end
        return least

    def _last_state(self, text: _Text, least: int, most: int) -> int:
        needs_own = self._draft and self._draft.saves_states and text.sequence.uses_draft
        kinds = [_STATE, self._identity.draft + _STATE] if needs_own else [_STATE]
        return self._last(text.names, least, most, *kinds)

    def _read(self, text: _Text, end: int, kind: bytes) -> Bytes | None:
        if not self._files.has(name := text.names.name(end, kind)):
            return None
        data = self._files.read(name)
        # Damage seldom stops at one file, and the later ones will not be read now.
        text.rewrite |= data is None
        return data

    def _restore_state(self, slot: RecurrentSlot, text: _Text, held: int, goal: int) -> None:
        while (length := self._last_state(text, held, goal)) > held:
            if (state := self._read(text, length, _STATE)) is not None:
                slot.resume((state, length))
                return
            goal = length - 1
        slot.drop_restored(held)

    def _restore_draft(self, draft: Proposer, slot: Slot, text: _Text, ends: list[int]) -> None:
        names, length = text.names, len(slot.tokens)
        # Its own last piece may end sooner than the target's, if the next turn ran without it.
        for end in sorted({*ends, length} - {0}):
            if (start := names.start_of(end)) < length:
                read = partial(self._read, text, end, self._identity.draft + _CELLS)
                draft.restore_cells(slot, start, text.sequence.tokens[start:end], read)
        if length and isinstance(slot, RecurrentSlot):
            state = self._read(text, length, self._identity.draft + _STATE)
            if state is not None:
                draft.restore_state(slot, length, state)

    def _save(self, slot: Slot, text: _Text, finished: bool) -> bool:
        """Whether it got to the end."""
        names, length, draft = text.names, len(slot.tokens), self._draft
        whole = {length} if finished else set()
        ends = {*names.cuts(text.cells, length), text.sequence.prompt_length, *whole}
        for end in sorted(end for end in ends if text.cells < end <= length):
            if self._files.busy:
                return False
            start = names.start_of(end)
            self._put(text, end, _CELLS, partial(slot.save_cells, start, end))
            if draft:
                kind = self._identity.draft + _CELLS
                self._put(text, end, kind, partial(draft.save_cells, slot, start, end))
            text.cells = end
        if not isinstance(slot, RecurrentSlot):
            return True
        if length - max([text.sequence.cached_tokens, *text.states]) >= _STATE_EVERY:
            whole = {length}
        for end in sorted({*slot.saved_lengths, *whole} - text.states):
            if self._files.busy:
                return False
            # A state is large, and so short a text is quickly read.
            if end >= BLOCK:
                self._put(text, end, _STATE, partial(slot.state_at, end))
                if draft:
                    kind = self._identity.draft + _STATE
                    self._put(text, end, kind, partial(draft.save_state, slot, end))
            text.states.add(end)
        return True

    def _put(self, text: _Text, end: int, kind: bytes, copy: Callable[[], Bytes | None]) -> None:
        name = text.names.name(end, kind)
        if self._files.has(name) and not text.rewrite:
            self._files.touch(name, text.used)
        elif (data := copy()) is not None:
            self._files.write(name, data, text.used)
