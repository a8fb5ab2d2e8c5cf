"""Choosing the slot in which a sequence runs."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

from ..sequence import Sequence
from ..target.slot import Slot, shared_prefix

# In tokens. A stranger has to guess this many at once to learn that they are cached.
BLOCK = 64
# A head reads a text up to this many rows late, and so shares that many cells fewer in a fork.
_UNSHARED = 2 * BLOCK
# A later turn often rewrites the last few tokens of this one's prompt, such as a thinking tag.
_REWRITTEN = 8
# The marks that end one message and open the next lie within this many tokens.
_BETWEEN_MESSAGES = 3


@dataclass
class _Use:
    """How a slot's text came to be there."""

    prompt_length: int = 0
    salt: str = ""
    # The worth of what had been dropped by then.
    base_worth: int = 0


@dataclass(frozen=True)
class Seat:
    """A free slot, the slot that can give a sequence most of its tokens, and how many."""

    slot: Slot
    source: Slot
    shared: int
    # The lengths at which later prompts may part from this one, the likeliest first.
    partings: list[int]


class SlotPool:
    """Knows which text is least worth keeping.

    That is GreedyDual's rule: a text is worth the tokens that it would take to read it again, on
    top of the worth of what had been dropped when it was last used. So short texts make way for a
    long one, but not for ever.

    It also decides how much of a text another prompt may reuse. A mark is a token that opens or
    ends a message.
    """

    def __init__(self, slots: list[Slot], is_mark: Callable[[int], bool]) -> None:
        self._is_mark = is_mark
        self._uses = {slot: _Use() for slot in slots}
        self._dropped_worth = 0
        # How many leading tokens two slots had in the same cells, when either was last taken.
        self._in_common: defaultdict[frozenset[Slot], int] = defaultdict(int)

    def idle(self, busy: Collection[Slot | None]) -> list[Slot]:
        """The slots that are not `busy`, the least worth keeping first."""
        idle = (slot for slot in self._uses if slot not in busy)
        return sorted(idle, key=self._own_worth)

    def cut_back(self, wanted: dict[Slot, int], cells: int, shares_cells: bool) -> Iterator[Slot]:
        """Shorten idle texts until `cells` hold the `wanted` lengths, and yield each slot cut."""
        lengths = {slot: wanted.get(slot, len(slot.tokens)) for slot in self._uses}
        if sum(lengths.values()) <= cells:
            return
        counted: list[Slot] = []
        while others := [slot for slot in self._uses if slot not in counted]:
            slot = next((slot for slot in wanted if slot not in counted), None) or max(
                others, key=lambda slot: self._worth(slot, counted)
            )
            shared = max(self._shared_cells(slot, counted) - _UNSHARED, 0) if shares_cells else 0
            if slot not in wanted and lengths[slot] > (most := shared + cells):
                # At a block, or the caller who needs the cells could choose where a text ends.
                lengths[slot] = slot.rewind(most - most % BLOCK)
                yield slot
            cells -= max(lengths[slot] - shared, 0)
            counted.append(slot)

    def take(self, sequence: Sequence, busy: Collection[Slot | None]) -> Seat:
        """Where `sequence` is to run.

        A text that goes on from a slot's prompt takes that slot. Any other takes the one that is
        least worth keeping, so that a shared opening costs no conversation its cache.
        """
        tokens, salt = sequence.tokens, sequence.params.cache_salt
        idle = self.idle(busy)
        matched = {slot: self._match(slot, tokens, salt, slot in idle) for slot in self._uses}
        shared = {slot: min(length, sequence.most_cached) for slot, length in matched.items()}
        continued = [slot for slot in idle if matched[slot] >= self._uses[slot].prompt_length > 0]
        slot = max(continued, key=shared.__getitem__, default=idle[0])
        if not continued:
            self._dropped_worth = max(self._dropped_worth, self._own_worth(slot))
        source = max([slot, *shared], key=lambda other: other.reachable(shared[other]))
        self._uses[slot] = _Use(sequence.prompt_length, salt, self._dropped_worth)
        return Seat(slot, source, shared[source], self._partings(sequence, max(shared.values())))

    def note_reuse(self, slot: Slot, source: Slot) -> None:
        """All that `slot` now holds lies in the cells of `source`, which may be itself."""
        for other in self._uses.keys() - {slot}:
            before = math.inf if other is source else self._in_common[frozenset((source, other))]
            self._in_common[frozenset((slot, other))] = int(min(before, len(slot.tokens)))

    def _shared_cells(self, slot: Slot, others: Iterable[Slot]) -> int:
        """How many leading tokens of `slot` lie in cells that one of `others` has too."""
        lengths = (min(self._in_common[frozenset((slot, o))], len(o.tokens)) for o in others)
        return min(max(lengths, default=0), len(slot.tokens))

    def _partings(self, sequence: Sequence, shared: int) -> list[int]:
        """`shared` is the most that it has in common with any slot's text."""
        prompt = sequence.tokens[: sequence.prompt_length]
        if not sequence.user_messages:
            return [self._next_turn(prompt), shared]
        # A new question keeps the system prompt. Once the user speaks again, many templates drop
        # the reasoning of all that was said since the last message. And that may be edited.
        first, last = sequence.user_messages
        earlier = self._opening(prompt, first), self._closing(prompt, last)
        return [self._next_turn(prompt), *earlier, shared, self._opening(prompt, last)]

    def _opening(self, prompt: list[int], inside: int) -> int:
        """What can be reused before the message that starts near position `inside`."""
        return self._after_mark(prompt, max(inside - BLOCK, 0), inside) or inside - inside % BLOCK

    def _closing(self, prompt: list[int], inside: int) -> int:
        """What can be reused up to the start of the message after that one."""
        end = next((at for at in range(inside, len(prompt)) if self._is_mark(prompt[at])), 0)
        return end and self._after_mark(prompt, end, min(end + _BETWEEN_MESSAGES, len(prompt) - 1))

    def _next_turn(self, prompt: list[int]) -> int:
        """A length that the next turn after `prompt` will be able to reuse."""
        length = len(prompt) - _REWRITTEN
        # If that turn rewrites the prompt's end, it matches up to where the answer's message opens.
        if opening := self._after_mark(prompt, max(length - _REWRITTEN, 0), len(prompt) - 1):
            return min(length, opening)
        return self._boundary(prompt, max(length, 0)) or length

    def _match(self, slot: Slot, tokens: list[int], salt: str, idle: bool) -> int:
        """How many leading `tokens` may come from `slot`.

        Whoever sends them learns that number, from the usage or the time taken. If it grew with
        each right token, they could guess another's text a token at a time. So it stops at the end
        of a block, of a message, of the slot's prompt, or of all its text once it is idle.
        """
        use = self._uses[slot]
        if salt != use.salt:
            return 0
        same = shared_prefix(tokens, slot.tokens)
        if idle and same == len(slot.tokens):
            return same
        whole_prompt = use.prompt_length if same >= use.prompt_length else 0
        return max(self._boundary(tokens, same), whole_prompt)

    def _boundary(self, tokens: list[int], length: int) -> int:
        """The last end of a block or of a message within `length`."""
        block = length - length % BLOCK
        return self._after_mark(tokens, block, length) or block

    def _after_mark(self, tokens: list[int], start: int, end: int) -> int:
        """The position after the last mark from `start` up to `end`, or 0."""
        return max((at + 1 for at in range(start, end) if self._is_mark(tokens[at])), default=0)

    def _own_worth(self, slot: Slot) -> int:
        return self._worth(slot, self._uses.keys() - {slot})

    def _worth(self, slot: Slot, others: Iterable[Slot]) -> int:
        """What lives on in one of `others` would not have to be read again."""
        own = len(slot.tokens) - self._shared_cells(slot, others)
        return self._uses[slot].base_worth + max(own, 1) if slot.tokens else 0
