"""A loaded DFlash draft, and what it has seen of one text."""

import numpy as np
from gguf import GGML_QUANT_SIZES
from numpy.typing import NDArray

from ....cython_ext.block import BlockGraph
from ....cython_ext.compute import Compute
from ....cython_ext.draft_graph import FeatureGraph
from ....cython_ext.ring import Ring
from ....formats.draft.spec import DraftSpec
from ....formats.errors import DFlashError
from ....validate.memory import ring_window
from ...options import CACHE_TYPES, EngineConfig
from ..shortlist import Shortlist
from .weights import Tensors, rope_tables

# A few sizes serve every count, so that each size keeps its graph.
_FEATURE_ROWS = (64, 16, 8, 7, 6, 5, 4, 3, 2, 1)
_MAX_WAITING = 256
_MAX_BLOCK_GRAPHS = 8


class DraftCache:
    """One text's ring. Feature rows wait until a block needs them, so not drafting costs little."""

    def __init__(self, compute: Compute, spec: DraftSpec, tensors: Tensors, ring: Ring) -> None:
        self.ring = ring
        self._compute, self._spec, self._tensors = compute, spec, tensors
        self._waiting: list[NDArray[np.float32]] = []
        self._positions: list[int] = []
        self._graphs: dict[int, FeatureGraph] = {}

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
            rows = next(size for size in _FEATURE_ROWS if size <= left)
            if rows not in self._graphs:
                graph = FeatureGraph(self._compute, self._spec, self._tensors, self.ring, rows)
                self._graphs[rows] = graph
            self._graphs[rows].append(features[done : done + rows], positions[done : done + rows])
            done += rows

    def rewind(self, position: int, least: int | None = None) -> int:
        """As `Ring.rewind`."""
        if position > self.ring.end:
            self.project()
        self._waiting, self._positions = [], []
        return self.ring.rewind(position, least)

    def copy_from(self, other: "DraftCache") -> None:
        """Hold the same text as `other`."""
        self._waiting, self._positions = other._waiting.copy(), other._positions.copy()
        self.ring.copy_from(other.ring)

    def wipe(self) -> None:
        """Forget everything, values that are not finite included."""
        self._waiting, self._positions = [], []
        self.ring.wipe()


class DFlashModel:
    """A draft's weights and graphs, with a cache for each of `config.slots` texts."""

    def __init__(
        self,
        compute: Compute,
        spec: DraftSpec,
        weights: Tensors,
        config: EngineConfig,
        context: int,
    ) -> None:
        kind = CACHE_TYPES[config.cache_type]
        if spec.head_size % GGML_QUANT_SIZES[kind][0]:
            cause = f"{config.cache_type} cannot hold the draft's heads of {spec.head_size} values"
            raise DFlashError("cache_type", cause, "Use f16.")
        self.spec = spec
        # Rows of a head that ggml has repacked cannot be picked out.
        self.can_trim_head = (
            compute.kernels is not None and spec.variant == "dflash" and not spec.draft_vocab_size
        )
        self._compute = compute
        self._tensors = weights | rope_tables(compute, spec, weights)
        self._flash = config.flash_attention is not False
        shape = (
            len(spec.layers),
            spec.kv_head_count * spec.head_size,
            ring_window(spec, min(config.draft_context, context)),
            spec.lattice.hidden_size if spec.lattice else 0,
        )
        self.caches = [
            DraftCache(compute, spec, self._tensors, Ring(compute, kind, *shape))
            for _ in range(config.slots)
        ]
        self._graphs: dict[tuple[object, ...], BlockGraph] = {}

    def warm_up(self) -> None:
        """Run once, which repacks the weights before anything is timed."""
        cache = self.caches[0]
        cache.append(np.zeros((1, self.spec.feature_size), np.float32), [0])
        self.blocks([cache], 2).propose([0], [1], 1)
        cache.wipe()

    def wipe(self) -> None:
        """Forget every text."""
        for cache in self.caches:
            cache.wipe()

    def blocks(
        self, caches: list[DraftCache], width: int, head_rows: int = 0, watch: bool = False
    ) -> BlockGraph:
        """The graph for a block of `width` positions over all that each of `caches` holds."""
        for cache in caches:
            cache.project()
        key = (*caches, width, head_rows, watch)
        graph = self._graphs.pop(key, None)
        if graph is None or not graph.fits_rings():
            graph = BlockGraph(
                self._compute,
                self.spec,
                self._tensors,
                [cache.ring for cache in caches],
                width,
                flash=self._flash,
                watch=watch,
                head_rows=head_rows,
                extra_rows=Shortlist.EXTRA_ROWS if head_rows else 0,
                rank_on_device=self._compute.has_devices,
            )
        if len(self._graphs) >= _MAX_BLOCK_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        self._graphs[key] = graph
        return graph
