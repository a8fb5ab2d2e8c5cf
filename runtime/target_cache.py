"""The target and the tokens in its cache: passes that extend it, and every way back."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from ..cython_ext.context import Context
from ..cython_ext.model import Model
from ..formats.target_file import TargetFile
from ..formats.target_memory import cache_sizes
from .checks import native_errors
from .devices import open_compute, require_memory
from .options import CACHE_TYPES, DEFAULT_CONTEXT, MAX_WIDTH, Setup
from .pass_shapes import LARGEST_SHAPE, PassShapes
from .tree import Tree
from .trial_load import require_loadable

PROMPT_CHUNK = 256
MAX_LEAVES = 8


@dataclass(frozen=True)
class Saved:
    """libllama's state after `tokens`."""

    tokens: list[int]
    state: NDArray[np.uint8]


class TargetCache:
    """`layers` are captured on every pass. Verifying up to `rows` rows is quick to undo."""

    def __init__(self, file: TargetFile, setup: Setup, layers: Sequence[int], rows: int) -> None:
        self.file = file
        self.size = setup.context or min(file.context_length, DEFAULT_CONTEXT)
        self.tokens: list[int] = []
        self.compute = open_compute(setup)
        require_loadable(file, layers, self.compute.threads)
        gpu_layers = -1 if setup.gpu_layers is None else setup.gpu_layers
        with native_errors(file.path, "loading it", "Download or convert it again."):
            self.model = Model(self.compute, file.paths, gpu_layers, file.end_tokens)
        # Recurrent states cannot fork, and a sliding window's cells are recycled per sequence.
        forks = rows > 2 and file.can_branch and not (self.model.recurrent or self.model.sliding)
        self.leaves = MAX_LEAVES if forks else 1
        # The last layer is computed only for rows that have logits.
        reads_last_layer = max(layers, default=-1) >= file.layer_count - 1
        self._all_outputs = reads_last_layer or not file.selects_outputs
        self.chunk = MAX_WIDTH if self._all_outputs else PROMPT_CHUNK
        kind = CACHE_TYPES[setup.cache_type]
        flash = setup.flash_attention
        if flash is None and kind == Type.F32:
            flash = False  # libllama's flash attention would narrow the cache to f16
        if flash is False and kind == Type.Q8_0:
            kind = Type.F16  # libllama cannot quantise values then, nor check that keys fit
        per_token, state = cache_sizes(file)
        require_memory(self.compute, "context", kind, per_token * self.size, 4 * state * rows)
        fix = "Try a smaller --context, or --cache-type f16."
        with native_errors(file.path, "setting up its cache", fix):
            self.context = Context(
                self.model,
                # Branches and padding take cells beyond the text's.
                size=max(self.size + LARGEST_SHAPE * bool(layers), self.chunk),
                batch_size=self.chunk,
                outputs=MAX_WIDTH,
                key_type=kind,
                value_type=kind,
                flash=flash,
                layers=layers,
                native_taps=file.has_layer_taps,
                sequences=self.leaves,
                snapshots=rows - 1 if self.model.recurrent else 0,
            )
        self._landmark: Saved | None = None
        self._before_pass: Saved | None = None
        self._trunk: list[int] = []
        self._as_tree = False
        self._shapes = PassShapes()

    def extend(self, tokens: list[int], outputs: int = 1) -> None:
        """Add at most `chunk` tokens, with logits for the last `outputs` of them."""
        self.context.decode(tokens, len(self.tokens), len(tokens) if self._all_outputs else outputs)
        self.tokens += tokens

    def verify(self, behind: list[int], tree: Tree) -> None:
        """Run `tree` after the text's tokens `behind` its anchor. `keep` must come next."""
        self._trunk = tokens = behind + tree.tokens
        if (
            self.model.recurrent
            and len(tree.tokens) > 1
            and len(tokens) > self.context.snapshots + 1
        ):
            self._before_pass = self._save_recurrent()
        rows, shift = len(tokens), len(behind)
        varying = tree.varying and not self.model.recurrent
        padding = self._shapes.fit(rows) - rows if varying and self.context.skips_padding else 0
        # To libllama a chain is another shape than a tree, so varying passes are all trees.
        self._as_tree = (varying and rows + padding > 1) or tree != Tree.chain(tree.tokens)
        if not self._as_tree:
            self.context.decode(tokens, len(self.tokens), rows)
            return
        parents = [*range(-1, shift), *(parent + shift for parent in tree.parents[1:])]
        parents += range(rows - 1, rows - 1 + padding)
        self.context.decode_tree(tokens + [0] * padding, parents, len(self.tokens), padding)

    def keep(self, rows: int) -> None:
        """Keep the first `rows` rows of the trunk that was verified, and undo the rest."""
        saved, self._before_pass = self._before_pass, None
        text = self.tokens
        text += self._trunk[:rows]
        whole = rows == len(self._trunk) and not self._as_tree
        if whole or (saved is None and self.context.truncate(len(text))):
            return
        self._fall_back(saved)
        self.catch_up(text)

    def catch_up(self, text: list[int]) -> None:
        """Run the part of `text` that comes after the cached tokens."""
        while len(self.tokens) < len(text):
            self.extend(text[len(self.tokens) :][: self.chunk])

    def rewind(self, length: int) -> int:
        """Keep at most `length` tokens, and return how many the cache could keep."""
        if length >= len(self.tokens):
            return len(self.tokens)
        if self._landmark and len(self._landmark.tokens) > length:
            self._landmark = None
        if length and not self.model.recurrent and self.context.truncate(length):
            del self.tokens[length:]
        else:
            self._fall_back(self._landmark)
        return len(self.tokens)

    def mark(self) -> None:
        """Let a recurrent target come back to this point, where it cannot simply rewind."""
        if self.model.recurrent and self.tokens:
            self._landmark = self._save_recurrent()

    def clear(self) -> None:
        """Forget everything."""
        self.context.clear()
        self.tokens = []
        self._landmark = self._before_pass = None

    def wipe(self) -> None:
        """Like `clear`, and zero the memory too: a masked NaN still poisons attention."""
        self.clear()
        self.context.clear(zero=True)

    def save(self) -> Saved:
        """A copy of the whole cache."""
        return Saved(self.tokens.copy(), self.context.save(recurrent_only=False))

    def restore(self, saved: Saved) -> None:
        """Go back to a copy from `save`."""
        self.clear()
        self.context.restore(saved.state, recurrent_only=False)
        self.tokens = saved.tokens.copy()

    def _save_recurrent(self) -> Saved:
        return Saved(self.tokens.copy(), self.context.save(recurrent_only=True))

    def _fall_back(self, saved: Saved | None) -> None:
        """Return to a recurrent state of this same text or, failing that, to nothing."""
        if saved and saved.tokens:
            self.context.restore(saved.state, recurrent_only=True)
            if self.context.truncate(len(saved.tokens)):
                self.tokens = saved.tokens.copy()
                return
        self.clear()
