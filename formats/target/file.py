"""A target GGUF, whole or split, read from its headers."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from .. import limits
from ..draft.dialects.names import EXTRA_HEAD, SHARED
from ..draft.dialects.rope import SCALING, read_sections
from ..draft.file import is_draft
from ..draft.other_ggufs import refuse_other_kind
from ..errors import DFlashError, RoleError, StrPath
from ..gguf.header import DOWNLOAD_AGAIN, Header, TensorInfo, read_header, with_scale
from ..gguf.keys import ARCHITECTURE, CONTEXT, HIDDEN, LAYERS, NAME, U32, KeyReader
from ..gguf.splits import split_names
from ..gguf.tokenizer_keys import CHAT_TEMPLATE, END_TOKENS, TOKENS, Vocabulary, read_vocabulary
from .architectures import (
    ALL_ROWS_LOGITS,
    LAST_LAYER_TAP,
    LAYER_TAPS,
    ONE_SEQUENCE,
    OWN_CELLS,
    SCALED_EMBEDDING,
)
from .fingerprint import embedding_signs, layout_hash, signs_differ
from .rotation import Rotation, read_rotations

PREDICTION_LAYERS = ".nextn_predict_layers"
_ORIGINAL_CONTEXT = f"{SCALING}original_context_length"
_SAMPLING = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repeat_penalty": "general.sampling.penalty_repeat",
    "penalty_window": "general.sampling.penalty_last_n",
}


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
    # A second one for requests with tools, which a few models have.
    tool_template: str | None
    # Those that end an answer, beyond the ones that libllama knows of.
    end_tokens: tuple[int, ...]
    rope_sections: tuple[int, ...]
    # Of the embedding and the head, those that are stored in a rotated basis.
    rotations: dict[str, Rotation]
    # The tensor types, by id, that the pinned ggml lacks.
    foreign_types: frozenset[int]
    # A LoRA adapter that it runs with.
    adapter: Path | None = None

    @property
    def path(self) -> Path:
        """The file, or its first split."""
        return self.header.path

    @property
    def vocab_size(self) -> int:
        """The number of tokens."""
        return len(self.vocabulary.tokens)

    @property
    def weight_bytes(self) -> int:
        """The size of all its tensors."""
        return sum(tensor.nbytes for tensor in self.tensors.values())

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

    @property
    def selects_outputs(self) -> bool:
        """Whether libllama gives the right logits when they are wanted for only some rows."""
        return self.architecture not in ALL_ROWS_LOGITS

    @property
    def shares_cache(self) -> bool:
        """Whether libllama computes the same with other sequences in the cache as without."""
        return self.architecture not in ONE_SEQUENCE

    @property
    def shares_cells(self) -> bool:
        """Whether libllama lets two sequences with one prefix use the same cells."""
        return self.architecture not in OWN_CELLS

    @property
    def sampling(self) -> dict[str, object]:
        """The sampling that its makers advise, under the names of our options."""
        values = {name: self.header.metadata.get(key) for name, key in _SAMPLING.items()}
        return {name: value for name, value in values.items() if value is not None}

    @property
    def has_prediction_layers(self) -> bool:
        """Whether the file keeps multi-token-prediction layers after its last."""
        return bool(self.header.metadata[self.architecture + LAYERS] > self.layer_count)

    @property
    def has_fused_gates(self) -> bool:
        """Whether its linear layers are stored as llama.cpp's converter now writes Qwen3.5's."""
        return any(".attn_qkv_gate." in name or ".ssm_beta_alpha." in name for name in self.tensors)

    @property
    def unscaled_context(self) -> int:
        """Its context, or with LongRoPE the part of it that the short factors serve."""
        original = self.header.metadata.get(self.architecture + _ORIGINAL_CONTEXT)
        has_two_sets = "rope_factors_long.weight" in self.tensors
        return original if has_two_sets and isinstance(original, int) else self.context_length

    def overrides_for(self, context: int) -> dict[str, int]:
        """Keys that make libllama choose LongRoPE's factors by one text's `context`.

        Left alone, it takes the long ones once the cells of all slots exceed the original context.
        """
        is_short = "rope_factors_long.weight" in self.tensors and context <= self.unscaled_context
        return {self.architecture + _ORIGINAL_CONTEXT: 2**31 - 1} if is_short else {}

    def template_mentions(self, variable: str) -> bool:
        """Whether there is a chat template that `variable` could make a difference to."""
        return variable in (self.chat_template or "")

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


def read_target(path: StrPath, read: Callable[[Path], Header] = read_header) -> TargetFile:
    """Read a target's headers through `read`. Whether it loads is for libllama to say."""
    headers = read_splits(read(Path(path)), read)
    refuse_other_kind(headers)
    refuse_layout_faults(headers)
    header = headers[0]
    if is_draft(header):
        cause = "this is a draft, which cannot run without a target"
        raise RoleError(path, cause, "Give the model that it was trained for as the target.")
    keys = KeyReader(header, "")
    keys.require(ARCHITECTURE)
    keys.architecture = keys.text(ARCHITECTURE) or ""
    keys.require(HIDDEN, LAYERS, CONTEXT, TOKENS)
    hidden = keys.count(HIDDEN, limits.WIDTH) or 0
    layers = keys.count(LAYERS, limits.LAYERS) or 1
    layers -= keys.count(PREDICTION_LAYERS, layers - 1, least=0) or 0
    context = keys.count(CONTEXT, limits.POSITIONS) or 0
    vocabulary = read_vocabulary(keys)
    name, template, sections = keys.text(NAME), keys.text(CHAT_TEMPLATE), read_sections(keys)
    tool_template = keys.text(f"{CHAT_TEMPLATE}.tool_use")
    end_tokens = keys.items(END_TOKENS, 0, limits.KEYS, U32) or ()
    _refuse_faults(keys)
    if vocabulary is None:
        raise DFlashError(path, "its token list is empty", "Use a model that generates text.")
    tensors = {name: tensor for split in headers for name, tensor in split.tensors.items()}
    shape = (len(vocabulary.tokens), hidden)
    embedding = _find_table(headers, shape, SHARED["embedding"])
    head = _find_table(headers, shape, EXTRA_HEAD, SHARED["head"], SHARED["embedding"])
    rotations = read_rotations(keys, hidden, {"embedding": embedding.name, "head": head.name})
    _refuse_faults(keys)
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
        embedding=with_scale(embedding, tensors),
        head=with_scale(head, tensors),
        chat_template=template,
        tool_template=tool_template,
        end_tokens=end_tokens,
        rope_sections=sections,
        rotations=rotations,
        foreign_types=frozenset(t for split in headers for t in split.foreign_tensors.values()),
    )


def _refuse_faults(keys: KeyReader) -> None:
    for fault in keys.faults:
        cause = f"this is not a usable language model: {fault.message}"
        raise DFlashError(keys.header.path, cause, "Use a model that generates text in llama.cpp.")


def read_splits(given: Header, read: Callable[[Path], Header]) -> list[Header]:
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
    return headers


def refuse_layout_faults(headers: list[Header]) -> None:
    """Raise if a tensor lies outside its file, or over another."""
    for header in headers:
        for fault in header.layout_faults():
            raise DFlashError(header.path, fault.message, DOWNLOAD_AGAIN)


def _find_table(headers: list[Header], shape: tuple[int, int], *names: str) -> TensorInfo:
    """The first of `names` that exists, as a row for every token. Any more rows are padding."""
    for name in names:
        for header in headers:
            if name in header.foreign_tensors:
                cause = f"{name} has the unsupported tensor type {header.foreign_tensors[name]}"
                raise DFlashError(header.path, cause, "Use another quantisation of this target.")
            if tensor := header.tensors.get(name):
                if tensor.shape[1:] != shape[1:] or tensor.shape[0] < shape[0]:
                    cause = (
                        f"{name} has shape {list(tensor.shape)}, and the keys give {list(shape)}"
                    )
                    raise DFlashError(header.path, cause, DOWNLOAD_AGAIN)
                nbytes = tensor.nbytes // tensor.shape[0] * shape[0]
                return replace(tensor, shape=shape, nbytes=nbytes)
    raise DFlashError(headers[0].path, f"the tensor {names[-1]} is missing", DOWNLOAD_AGAIN)
