"""Choosing the slot in which a sequence runs."""

from collections.abc import Collection
from dataclasses import dataclass

from ..target.slot import Slot


def shared_prefix(first: list[int], second: list[int]) -> int:
    """How many leading tokens the two have in common."""
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))


@dataclass
class _Use:
    """How a slot's text came to be there."""

    prompt_length: int = 0
    # The worth of what had been dropped by then.
    base_worth: int = 0
    # So many of its leading tokens live on in a fork.
    forked: int = 0


class SlotPool:
    """Knows which text is least worth keeping.

    That is GreedyDual's rule: a text is worth the tokens that it would take to read it again, on
    top of the worth of what had been dropped when it was last used. So short texts make way for a
    long one, but not for ever.
    """

    def __init__(self, slots: list[Slot]) -> None:
        self._uses = {slot: _Use() for slot in slots}
        self._dropped_worth = 0

    def idle(self, busy: Collection[Slot | None]) -> list[Slot]:
        """The slots that are not `busy`, the least worth keeping first."""
        return sorted((slot for slot in self._uses if slot not in busy), key=self._worth)

    def take(
        self, tokens: list[int], reusable: int, busy: Collection[Slot | None]
    ) -> tuple[Slot, Slot, int]:
        """A free slot for `tokens`, the slot that has most of their first `reusable`, and how many.

        A text that goes on from a slot's prompt takes that slot. Any other takes the one that is
        least worth keeping, so that a shared opening costs no conversation its cache.
        """
        shared = {slot: min(shared_prefix(tokens, slot.tokens), reusable) for slot in self._uses}
        idle = self.idle(busy)
        continued = [slot for slot in idle if shared[slot] >= self._uses[slot].prompt_length > 0]
        slot = max(continued, key=shared.__getitem__, default=idle[0])
        if not continued:
            self._dropped_worth = max(self._dropped_worth, self._worth(slot))
        source = max([slot, *shared], key=lambda other: other.reachable(shared[other]))
        self._uses[source].forked = source.reachable(shared[source])
        self._uses[slot] = _Use(len(tokens), self._dropped_worth)
        return slot, source, shared[source]

    def _worth(self, slot: Slot) -> int:
        use = self._uses[slot]
        return use.base_worth + max(len(slot.tokens) - use.forked, 1) if slot.tokens else 0
