"""Choosing the slot in which a sequence runs."""

from collections.abc import Collection

from ..target.slot import Slot

# A prompt that repeats this much of a slot's last one continues that conversation.
_SAME_CONVERSATION = 0.75


def shared_prefix(first: list[int], second: list[int]) -> int:
    """How many leading tokens the two have in common."""
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))


class SlotPool:
    """Remembers what each slot was last used for, and which text is least worth keeping.

    That is GreedyDual's rule: a text is worth the tokens that it would take to read it again, on
    top of the worth of what had been dropped when it was last used. So short texts make way for a
    long one, but not for ever.
    """

    def __init__(self, slots: list[Slot]) -> None:
        # Each slot's latest prompt length, the least recently taken first.
        self._prompts = dict.fromkeys(slots, 0)
        self._base_worth = dict.fromkeys(slots, 0)
        self._dropped_worth = 0

    def idle(self, busy: Collection[Slot | None]) -> list[Slot]:
        """The slots that are not `busy`, the least worth keeping first."""
        return sorted((slot for slot in self._prompts if slot not in busy), key=self._worth)

    def take(self, tokens: list[int], busy: Collection[Slot | None]) -> tuple[Slot, int]:
        """The free slot that shares the longest prefix with `tokens`, and that prefix's length.

        A template's opening alone is not worth another conversation's cache. If no slot offers
        more, it is the one that is least worth keeping.
        """
        shared = {slot: shared_prefix(tokens, slot.tokens) for slot in self.idle(busy)}
        worthwhile = [
            slot
            for slot, length in shared.items()
            if length
            and length >= min(_SAME_CONVERSATION * self._prompts[slot], len(slot.tokens) / 2)
        ]
        slot = max(worthwhile, key=shared.__getitem__, default=next(iter(shared)))
        if not worthwhile:
            self._dropped_worth = max(self._dropped_worth, self._worth(slot))
        del self._prompts[slot]
        self._prompts[slot], self._base_worth[slot] = len(tokens), self._dropped_worth
        return slot, shared[slot]

    def _worth(self, slot: Slot) -> int:
        return self._base_worth[slot] + len(slot.tokens) if slot.tokens else 0
