"""A head that guesses from a target's hidden states: inside its GGUF, or in a file of its own."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from .. import limits
from ..draft.dialects.names import SHARED
from ..draft.other_ggufs import ASSISTANT, EAGLE, MTP_HEAD, OtherKind, other_kind
from ..errors import DFlashError
from ..gguf.header import Header, TensorInfo
from ..gguf.keys import ARCHITECTURE, HIDDEN, I32, LAYERS, U32, KeyReader
from ..gguf.tokenizer_keys import TOKENS, Vocabulary, read_vocabulary
from .architectures import HEAD_COPIES_CELLS, MTP_GRAPHS
from .file import PREDICTION_LAYERS, TargetFile, refuse_layout_faults

HeadKind = Literal["mtp", "assistant", "eagle3"]

# The architecture whose cache Gemma 4's assistant reads.
ASSISTED = "gemma4"
_KINDS: dict[OtherKind | None, HeadKind] = {
    MTP_HEAD: "mtp",
    ASSISTANT: "assistant",
    EAGLE: "eagle3",
}
_TARGET_WIDTH = {
    "mtp": HIDDEN,
    "assistant": ".embedding_length_out",
    "eagle3": ".target_hidden_size",
}
_TARGET_LAYERS = ".target_layers"


@dataclass(frozen=True, eq=False)
class HeadFile:
    """`header` is that of the first split. `tensors` are the head's alone."""

    header: Header
    paths: tuple[Path, ...]
    tensors: dict[str, TensorInfo]
    kind: HeadKind
    architecture: str
    # Whether it shares the target's file.
    inside: bool
    # Its layers' numbers. Those of an MTP head follow the target's.
    layers: range
    hidden_size: int
    target_hidden_size: int
    vocabulary: Vocabulary
    # For EAGLE-3, as 0-based layer outputs.
    target_layer_ids: tuple[int, ...] = ()

    @property
    def path(self) -> Path:
        """The file, or its first split."""
        return self.header.path

    @property
    def called(self) -> str:
        """Its kind in a sentence."""
        return next(other.called for other, kind in _KINDS.items() if other and kind == self.kind)

    @property
    def vocab_size(self) -> int:
        """The number of tokens."""
        return len(self.vocabulary.tokens)

    @property
    def trained_steps(self) -> int:
        """How many guesses have a layer of their own. A single layer serves any number."""
        return len(self.layers) if self.kind == "mtp" else 1

    @property
    def shares_cells(self) -> bool:
        """Whether libllama lets two sequences with one prefix use the same cells."""
        return self.architecture not in HEAD_COPIES_CELLS

    @property
    def embedding(self) -> TensorInfo | None:
        """None if it looks tokens up in the target's."""
        if self.kind == "assistant":
            return None
        return self._first(self._of_first_layer("embed_tokens"), SHARED["embedding"])

    @property
    def head(self) -> TensorInfo | None:
        """Its output matrix. None if that is the target's."""
        tied = () if self.kind == "eagle3" else (SHARED["embedding"],)
        return self._first(self._of_first_layer("shared_head_head"), SHARED["head"], *tied)

    @property
    def draft_vocab_size(self) -> int | None:
        """How many tokens it scores, if it lists some of the vocabulary."""
        listed = self.tensors.get(SHARED["d2t"])
        return listed.shape[0] if listed else None

    @property
    def obstacle(self) -> str | None:
        """Why libllama would abort on it, as far as its header shows."""
        if self.kind != "mtp":
            return None
        if self.architecture not in MTP_GRAPHS:
            return f"libllama has no MTP graph for {self.architecture[:40]}"
        for layer in self.layers:
            if (name := f"blk.{layer}.nextn.eh_proj.weight") not in self.tensors:
                return f"the tensor {name} is missing"
        return None

    def _of_first_layer(self, name: str) -> str:
        return f"blk.{self.layers.start}.nextn.{name}.weight"

    def _first(self, *names: str) -> TensorInfo | None:
        return next((self.tensors[name] for name in names if name in self.tensors), None)


def declared_head(target: TargetFile) -> HeadFile | None:
    """The MTP head that a target's keys say it has, whether or not that can run."""
    if not target.has_prediction_layers:
        return None
    layers = range(target.layer_count, target.header.metadata[target.architecture + LAYERS])
    prefixes = tuple(f"blk.{layer}." for layer in layers)
    return HeadFile(
        header=target.header,
        paths=target.paths,
        tensors={name: t for name, t in target.tensors.items() if name.startswith(prefixes)},
        kind="mtp",
        architecture=target.architecture,
        inside=True,
        layers=layers,
        hidden_size=target.hidden_size,
        target_hidden_size=target.hidden_size,
        vocabulary=target.vocabulary,
    )


def head_kind(headers: list[Header]) -> HeadKind | None:
    """That of the splits of one file, if they hold a head alone."""
    return _KINDS.get(other_kind(headers))


def read_head(headers: list[Header]) -> HeadFile:
    """From splits that have a `head_kind`."""
    refuse_layout_faults(headers)
    kind, keys = _KINDS[other_kind(headers)], KeyReader(headers[0], "")
    keys.architecture = keys.text(ARCHITECTURE) or ""
    keys.require(ARCHITECTURE, HIDDEN, LAYERS, TOKENS, _TARGET_WIDTH[kind])
    keys.require(_TARGET_LAYERS if kind == "eagle3" else PREDICTION_LAYERS)
    count = keys.count(LAYERS, limits.LAYERS) or 1
    own = keys.count(PREDICTION_LAYERS, count) if kind == "mtp" else count
    widths = [keys.count(key, limits.WIDTH) or 0 for key in (HIDDEN, _TARGET_WIDTH[kind])]
    inputs = keys.items(_TARGET_LAYERS, 3, 3, I32, U32) if kind == "eagle3" else ()
    vocabulary = read_vocabulary(keys)
    if keys.faults or vocabulary is None:
        fault = keys.faults[0].message if keys.faults else "its token list is empty"
        fix = "Use a GGUF of it that llama.cpp's converter made."
        raise DFlashError(headers[0].path, f"this is not a usable head: {fault}", fix)
    return HeadFile(
        header=headers[0],
        paths=tuple(split.path for split in headers),
        tensors={name: tensor for split in headers for name, tensor in split.tensors.items()},
        kind=kind,
        architecture=keys.architecture,
        inside=False,
        layers=range(count - (own or 1), count),
        hidden_size=widths[0],
        target_hidden_size=widths[1],
        vocabulary=vocabulary,
        target_layer_ids=tuple(layer - 1 for layer in inputs or ()),
    )
