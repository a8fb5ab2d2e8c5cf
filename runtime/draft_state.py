"""A loaded draft and what it has seen of the text."""

import numpy as np
from gguf import GGML_QUANT_SIZES
from numpy.typing import NDArray

from ..cython_ext.block import BlockGraph
from ..cython_ext.compute import Compute
from ..cython_ext.draft_graph import FeatureGraph
from ..cython_ext.ring import Ring
from ..formats.errors import DFlashError
from ..formats.spec import DraftSpec
from .devices import require_memory
from .draft_weights import Tensors, rope_tables
from .options import CACHE_TYPES, Setup
from .shortlist import Shortlist

# For each slot that guesses: its best tokens with their probabilities, best first.
Guesses = list[list[tuple[int, float]]]

_FEATURE_CHUNK = 64
_MAX_WAITING = 256
_MAX_BLOCK_GRAPHS = 8


class DraftState:
    """Feature rows wait until a block needs them, so a draft that is not asked costs little."""

    def __init__(
        self, compute: Compute, spec: DraftSpec, weights: Tensors, setup: Setup, context: int
    ) -> None:
        kind = CACHE_TYPES[setup.cache_type]
        if spec.head_size % GGML_QUANT_SIZES[kind][0]:
            cause = f"{setup.cache_type} cannot hold the draft's heads of {spec.head_size} values"
            raise DFlashError("cache_type", cause, "Use f16.")
        self.spec = spec
        self._compute = compute
        self._tensors = weights | rope_tables(compute, spec, weights)
        self._flash = setup.flash_attention is not False
        reach = max(layer.window or context for layer in spec.layers)
        window = min(setup.draft_context, context, reach)
        row_size = spec.kv_head_count * spec.head_size
        require_memory(compute, "draft_context", kind, 2 * len(spec.layers) * window * row_size)
        state_size = spec.lattice.hidden_size if spec.lattice else 0
        self.ring = Ring(compute, kind, len(spec.layers), row_size, window, state_size)
        self._waiting: list[NDArray[np.float32]] = []
        self._positions: list[int] = []
        self._feature_graphs: dict[int, FeatureGraph] = {}
        self._block_graphs: dict[tuple[int, int, bool], BlockGraph] = {}

    @property
    def end(self) -> int:
        """One past the newest row's position."""
        return self._positions[-1] + 1 if self._positions else self.ring.end

    def append(self, features: NDArray[np.float32], positions: range | list[int]) -> None:
        """Take accepted rows, whose positions rise from `end` on."""
        if positions and positions[0] < self.end:
            raise ValueError(f"position {positions[0]} is stale: the draft is at {self.end}")
        self._waiting.append(features)
        self._positions += positions
        if len(self._positions) >= _MAX_WAITING:
            self.project()

    def project(self) -> None:
        """Move the waiting rows into the ring."""
        if not self._positions:
            return
        features, positions = np.concatenate(self._waiting), np.array(self._positions, np.int32)
        self._waiting, self._positions = [], []
        done = 0
        while left := len(positions) - done:
            # A few sizes serve every count, so that each size keeps its graph.
            rows = left if left <= 16 else min(_FEATURE_CHUNK, left // 16 * 16)
            if rows not in self._feature_graphs:
                graph = FeatureGraph(self._compute, self.spec, self._tensors, self.ring, rows)
                self._feature_graphs[rows] = graph
            self._feature_graphs[rows].append(
                features[done : done + rows], positions[done : done + rows]
            )
            done += rows

    def rewind(self, position: int) -> int:
        """Drop the rows from `position` on. Returns where rows are needed again from."""
        if position > self.ring.end:
            self.project()
        self._waiting, self._positions = [], []
        return self.ring.rewind(position)

    def wipe(self) -> None:
        """Forget everything, values that are not finite included."""
        self._waiting, self._positions = [], []
        self.ring.wipe()

    def save(self) -> object:
        """A copy of what the draft has seen."""
        self.project()
        return self.ring.save()

    def restore(self, saved: object) -> None:
        """Go back to a copy from `save`."""
        self._waiting, self._positions = [], []
        self.ring.restore(saved)

    def block(self, width: int, head_rows: int = 0, watch: bool = False) -> BlockGraph:
        """The graph for a block of `width` slots over everything appended so far."""
        self.project()
        key = (width, head_rows, watch)
        graph = self._block_graphs.get(key)
        if graph is None or not graph.fits_ring():
            if len(self._block_graphs) >= _MAX_BLOCK_GRAPHS:
                self._block_graphs.clear()
            graph = self._block_graphs[key] = BlockGraph(
                self._compute,
                self.spec,
                self._tensors,
                self.ring,
                width,
                flash=self._flash,
                watch=watch,
                head_rows=head_rows,
                extra_rows=Shortlist.EXTRA_ROWS if head_rows else 0,
            )
        return graph

    def propose(
        self,
        anchor: int,
        position: int,
        width: int,
        choices: int = 1,
        shortlist: Shortlist | None = None,
    ) -> Guesses | None:
        """Guess what follows `anchor`, which stands at `position`. None if that is not finite."""
        if shortlist is None:
            return self.block(width).propose(anchor, position, choices)
        return self.block(width, shortlist.head_rows).propose(
            anchor, position, choices, shortlist.extra
        )
