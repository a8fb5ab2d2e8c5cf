"""Padding passes to a few sizes, because libllama rebuilds its graph whenever the size changes."""

_SHAPES = (1, 4, 6, 8, 12, 16)
LARGEST_SHAPE = _SHAPES[-1]
# Shrinking and growing back cost about as much as carrying this many rows of padding.
_PATIENCE = 36


class PassShapes:
    """Grows at once, and shrinks when the padding has cost as much as a change would."""

    def __init__(self) -> None:
        self._shape = 1
        self._wasted = 0
        # The largest shape that was needed while the waste built up.
        self._needed = 1

    def fit(self, rows: int) -> int:
        """The size to pad the next pass to."""
        snug = next((shape for shape in _SHAPES if shape >= rows), rows)
        self._needed = max(self._needed, snug)
        self._wasted += self._shape - snug
        if snug >= self._shape or self._wasted > _PATIENCE:
            self._shape, self._wasted, self._needed = self._needed, 0, 1
        return self._shape
