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
    """Remembers what each slot was last used for."""

    def __init__(self, slots: list[Slot]) -> None:
        # Each slot's latest prompt length, the least recently taken first.
        self._prompts = dict.fromkeys(slots, 0)

    def take(self, tokens: list[int], busy: Collection[Slot | None]) -> tuple[Slot, int]:
        """The free slot that shares the longest prefix with `tokens`, and that prefix's length.

        A template's opening alone is not worth another conversation's cache. If no slot offers
        more, it is the one that has waited longest.
        """
        shared = {s: shared_prefix(tokens, s.tokens) for s in self._prompts if s not in busy}
        worthwhile = [
            slot
            for slot, length in shared.items()
            if length
            and length >= min(_SAME_CONVERSATION * self._prompts[slot], len(slot.tokens) / 2)
        ]
        slot = max(worthwhile, key=shared.__getitem__, default=next(iter(shared)))
        del self._prompts[slot]
        self._prompts[slot] = len(tokens)
        return slot, shared[slot]
