"""Choosing the slot in which a sequence runs."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from ..sequence import Sequence
from ..target.slot import Slot, shared_prefix

# In tokens. A stranger has to guess this many at once to learn that they are cached.
BLOCK = 64
# A later turn often rewrites the last few tokens of this one's prompt, such as a thinking tag.
_REWRITTEN = 8


@dataclass
class _Use:
    """How a slot's text came to be there."""

    prompt_length: int = 0
    salt: str = ""
    # The worth of what had been dropped by then.
    base_worth: int = 0
    # So many of its leading tokens live on in a fork.
    forked: int = 0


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

    def idle(self, busy: Collection[Slot | None]) -> list[Slot]:
        """The slots that are not `busy`, the least worth keeping first."""
        return sorted((slot for slot in self._uses if slot not in busy), key=self._worth)

    def take(self, sequence: Sequence, busy: Collection[Slot | None]) -> tuple[Slot, Slot, int]:
        """A free slot for `sequence`, the slot that can give it most of its tokens, and how many.

        A text that goes on from a slot's prompt takes that slot. Any other takes the one that is
        least worth keeping, so that a shared opening costs no conversation its cache.
        """
        tokens, salt = sequence.tokens, sequence.params.cache_salt
        idle = self.idle(busy)
        matched = {slot: self._match(slot, tokens, salt, slot in idle) for slot in self._uses}
        # The last token has to be run, for its logits.
        most = min(sequence.reusable, len(tokens) - 1)
        shared = {slot: min(length, most) for slot, length in matched.items()}
        continued = [slot for slot in idle if matched[slot] >= self._uses[slot].prompt_length > 0]
        slot = max(continued, key=shared.__getitem__, default=idle[0])
        if not continued:
            self._dropped_worth = max(self._dropped_worth, self._worth(slot))
        source = max([slot, *shared], key=lambda other: other.reachable(shared[other]))
        self._uses[source].forked = source.reachable(shared[source])
        self._uses[slot] = _Use(sequence.prompt_length, salt, self._dropped_worth)
        return slot, source, shared[source]

    def parting(self, prompt: list[int]) -> int:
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

    def _worth(self, slot: Slot) -> int:
        use = self._uses[slot]
        return use.base_worth + max(len(slot.tokens) - use.forked, 1) if slot.tokens else 0
