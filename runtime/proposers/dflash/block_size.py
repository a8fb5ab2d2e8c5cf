"""How long a block to draft under `auto`."""

from ...averages import Average, UsualTime
from ...sequence import Sequence
from ..protocol import Choices, DraftBudget

_WIDTHS = (4, 6, 8, 12, 16, 24, 32)
_TRY_LONGER_EVERY = 16
# In tokens. A draft whose first guess earns less is not tried on longer blocks.
_USEFUL = 0.1


class BlockSize:
    """Starts from a short block, and lengthens it while that earns more than it costs."""

    def __init__(self, trained: int) -> None:
        widths = [width for width in _WIDTHS if width < trained] + [trained]
        # For one sequence's block.
        self._seconds = {width: UsualTime() for width in widths}
        # By depth: a guess's chance of being accepted, less the price of its row.
        self._earnings = [Average(0.0, weight=0.15) for _ in range(trained)]
        self._rounds = 0

    def choose(self, budget: DraftBudget) -> int:
        """The next block's width."""
        widths = list(self._seconds)
        timed = [width for width in widths if self._seconds[width].seconds]
        if not timed:
            return widths[0]

        def profit(width: int) -> float:
            earned = sum(earning.value for earning in self._earnings[: width - 1])
            return earned - budget.second * self._seconds[width].seconds

        best = max(timed, key=profit)
        self._rounds += 1
        longer = next((width for width in widths if width > best), best)
        due = longer not in timed or self._rounds % _TRY_LONGER_EVERY == 0
        return longer if due and self._earnings[0].value > _USEFUL else best

    def record(
        self, width: int, blocks: dict[Sequence, list[Choices]], seconds: float, budget: DraftBudget
    ) -> float:
        """Learn from one pass over `blocks`. Returns the seconds that such a pass usually takes."""
        for sequence, block in blocks.items():
            path_probability = 1.0
            for depth, choices in enumerate(block):
                path_probability *= budget.judges[sequence].chance(depth, choices[0][1])
                price = budget.row_price(depth * len(blocks))
                self._earnings[depth].record(max(path_probability - price, 0))
        return len(blocks) * self._seconds[width].record(seconds / len(blocks))
