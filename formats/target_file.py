"""A target GGUF, whole or split, read from its headers."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from . import limits
from .dialects.base import CONTEXT, HIDDEN, LAYERS
from .dialects.names import EXTRA_HEAD, SHARED
from .dialects.rope import read_sections
from .draft_file import SWAPPED, is_draft
from .errors import DFlashError, StrPath
from .fingerprint import embedding_signs, layout_hash, signs_differ
from .header import DOWNLOAD_AGAIN, Header, TensorInfo, read_header
from .keys import ARCHITECTURE, NAME, KeyReader
from .splits import split_names
from .target_architectures import LAST_LAYER_TAP, LAYER_TAPS, SCALED_EMBEDDING
from .target_checks import abort_causes
from .tokenizer_keys import CHAT_TEMPLATE, TOKENS, Vocabulary, read_vocabulary


@dataclass(frozen=True, eq=False)
class TargetFile:
    """What a draft needs to know of its target. `header` is that of the first split."""

    header: Header
    paths: tuple[Path, ...]
    tensors: dict[str, TensorInfo]
    architecture: str
    name: str | None
    hidden_size: int
    # Without the multi-token-prediction layers that some files keep after the last.
    layer_count: int
    context_length: int
    vocabulary: Vocabulary
    embedding: TensorInfo
    head: TensorInfo
    chat_template: str | None
    rope_sections: tuple[int, ...]
    # Some weights are stored in a rotated basis, so they cannot be borrowed as they are.
    rotated: bool

    @property
    def path(self) -> Path:
        """The file, or its first split."""
        return self.header.path

    @property
    def vocab_size(self) -> int:
        """The number of tokens."""
        return len(self.vocabulary.tokens)

    @property
    def embedding_scale(self) -> float:
        """What the target multiplies its embedding by, and its draft must too."""
        return math.sqrt(self.hidden_size) if self.architecture in SCALED_EMBEDDING else 1.0

    @property
    def has_layer_taps(self) -> bool:
        """Whether libllama can hand out this architecture's layer inputs."""
        return self.architecture in LAYER_TAPS

    @property
    def has_last_layer_tap(self) -> bool:
        """Whether libllama can hand out the last layer's output too."""
        return self.architecture in LAST_LAYER_TAP

    def template_mentions(self, variable: str) -> bool:
        """Whether there is a chat template that `variable` could make a difference to."""
        return variable in (self.chat_template or "")

    def abort_causes(self) -> Iterator[str]:
        """The faults on which libllama would take the process down."""
        return abort_causes(self.header, self.tensors, self.vocabulary)

    def _layout_hash(self) -> str:
        tokens = self.vocabulary.tokens
        return layout_hash(self.architecture, self.hidden_size, self.layer_count, tokens)

    def _signs(self) -> str:
        return embedding_signs(self.embedding) if self.header.local else ""

    def fingerprint(self) -> str:
        """What a draft records of the target it was made for. Reads 16 embedding rows."""
        return f"{self._layout_hash()}:{self._signs()}"

    def differs_from(self, fingerprint: str, *, weights: bool) -> str | None:
        """What sets this target apart from the one behind `fingerprint`, if anything does."""
        layout, _, signs = fingerprint.partition(":")
        if layout != self._layout_hash():
            return "architecture, sizes or tokens"
        return "embedding weights" if weights and signs_differ(signs, self._signs()) else None


def open_target(path: StrPath) -> TargetFile:
    """Read a target's headers, and refuse one that is damaged or would make libllama abort."""
    target = read_target(path)
    for cause in target.abort_causes():
        raise DFlashError(path, f"libllama cannot load this model: {cause}", DOWNLOAD_AGAIN)
    return target


def read_target(path: StrPath, read: Callable[[Path], Header] = read_header) -> TargetFile:
    """Read a target's headers through `read`, for a caller that will not load it."""
    headers = _read_splits(read(Path(path)), read)
    header = headers[0]
    if is_draft(header):
        raise DFlashError(
            path, "this is a DFlash draft, which cannot run without a target", SWAPPED
        )
    keys = KeyReader(header, "")
    keys.require(ARCHITECTURE)
    keys.architecture = keys.text(ARCHITECTURE) or ""
    keys.require(HIDDEN, LAYERS, CONTEXT, TOKENS)
    hidden = keys.count(HIDDEN, limits.WIDTH) or 0
    layers = keys.count(LAYERS, limits.LAYERS) or 1
    layers -= keys.count(".nextn_predict_layers", layers - 1, least=0) or 0
    context = keys.count(CONTEXT, limits.POSITIONS) or 0
    vocabulary = read_vocabulary(keys)
    name, template, sections = keys.text(NAME), keys.text(CHAT_TEMPLATE), read_sections(keys)
    if keys.faults or vocabulary is None:
        cause = keys.faults[0].message if keys.faults else "the token list is empty"
        raise DFlashError(path, f"this is not a usable language model: {cause}", DOWNLOAD_AGAIN)
    tensors = {name: tensor for split in headers for name, tensor in split.tensors.items()}
    shape = (len(vocabulary.tokens), hidden)
    return TargetFile(
        header=header,
        paths=tuple(split.path for split in headers),
        tensors=tensors,
        architecture=keys.architecture,
        name=name,
        hidden_size=hidden,
        layer_count=layers,
        context_length=context,
        vocabulary=vocabulary,
        embedding=_find_table(headers, shape, SHARED["embedding"]),
        head=_find_table(headers, shape, EXTRA_HEAD, SHARED["head"], SHARED["embedding"]),
        chat_template=template,
        rope_sections=sections,
        rotated=any(key.startswith("prism.hadamard.") for key in header.entries),
    )


def _read_splits(given: Header, read: Callable[[Path], Header]) -> list[Header]:
    """The headers of every split of the model that `given` is part of, first to last."""
    count = given.metadata.get("split.count", 1)
    headers = [given]
    if count not in (0, 1):
        names = split_names(given.path.name)
        if len(names) != count:
            fix = "Give the splits their names back: NAME-00001-of-0000N.gguf and so on."
            raise DFlashError(given.path, "this is one split of a model, but not named so", fix)
        paths = [given.path.with_name(name) for name in names]
        for path in paths:
            if given.local and not path.exists():
                raise DFlashError(path, "this split of the target is missing", "Download it too.")
        headers = [given if path == given.path else read(path) for path in paths]
    for header in headers:
        for fault in header.layout_faults():
            raise DFlashError(header.path, fault.message, DOWNLOAD_AGAIN)
    return headers


def _find_table(headers: list[Header], shape: tuple[int, int], *names: str) -> TensorInfo:
    """The first of `names` that exists, which must have a row for every token."""
    for name in names:
        for header in headers:
            if name in header.foreign_tensors:
                cause = f"{name} has the unknown tensor type {header.foreign_tensors[name]}"
                raise DFlashError(header.path, cause, "Use another quantisation of this target.")
            if tensor := header.tensors.get(name):
                if tensor.shape != shape:
                    cause = (
                        f"{name} has shape {list(tensor.shape)}, and the keys give {list(shape)}"
                    )
                    raise DFlashError(header.path, cause, DOWNLOAD_AGAIN)
                return tensor
    raise DFlashError(headers[0].path, f"the tensor {names[-1]} is missing", DOWNLOAD_AGAIN)
