"""What the dialects share: `DraftSpec` to keys and names, and back.

A value that a dialect has no key for goes under llama.cpp's name for it, and under ours where
no engine has one. Loaders skip the keys they do not know.
"""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import ClassVar, Literal

from ... import limits
from ...gguf.entries import Entry
from ...gguf.faults import Defect
from ...gguf.header import Header, TensorInfo, with_scale
from ...gguf.keys import (
    ARCHITECTURE,
    BOOL,
    CONTEXT,
    EPSILON,
    F32,
    FFN,
    HEADS,
    HIDDEN,
    I32,
    KEY_SIZE,
    KV_HEADS,
    LAYERS,
    OWN,
    STRING,
    U32,
    VALUE_SIZE,
    VOCAB,
    KeyReader,
    KeyWriter,
)
from ...gguf.tokenizer_keys import TOKENS, tokenizer_entries
from ..inventory import stays_f32, tensor_shapes
from ..spec import Activation, Convolution, DraftSpec, Markov, Selector
from .lilicorr import lattice_names, read_lattice, write_lattice
from .names import EXTRA_HEAD
from .per_layer import read_layers, uniform_count, write_layers
from .provenance import Provenance, write_provenance
from .rope import read_rope, read_sections, read_unrotated, write_rope

EMBEDDING_SCALE = ".embedding_scale"
LAGUNA = ".dflash.laguna"
_ACTIVATION = ".hidden_activation"
_FROM_ANCHOR = ".sample_from_anchor"
_BORROWS_HEAD = OWN + "borrows_head"
_AFTER_FINAL_NORM = OWN + "after_final_norm"
# Field of `DraftSpec` to key. Each is written only where it differs from the field's default.
_FACTORS = {
    "embedding_scale": EMBEDDING_SCALE,
    "attention_scale": ".attention.scale",
    "value_scale": ".attention.value_scale",
    "logit_scale": ".logit_scale",
    "softcap": ".final_logit_softcapping",
    "backbone_theta": ".dflash.backbone_rotary_base",
}
_CONVOLUTION = (".conv_kernel_size", ".conv_group_size")
_SELECTOR = (".selector_rank", ".selector_top_k")
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_INDEX = re.compile(r"(?<=\.)(?:0|[1-9][0-9]{0,3})(?=\.|\Z)")


def rename(name: str, table: Mapping[str, str]) -> str | None:
    """Look `name` up in a table whose entries hold `{}` for an index."""
    if "{" in name:
        return None
    found = table.get(_INDEX.sub("{}", name))
    return found and found.format(*_INDEX.findall(name))


def write_sizes(keys: KeyWriter, spec: DraftSpec) -> None:
    """Set the size keys, which targets have too."""
    for key, count in {
        LAYERS: len(spec.layers),
        CONTEXT: spec.context_length,
        HIDDEN: spec.hidden_size,
        FFN: spec.ffn_size,
        HEADS: spec.head_count,
        KV_HEADS: spec.kv_head_count,
        KEY_SIZE: spec.head_size,
        VALUE_SIZE: spec.head_size,
        VOCAB: spec.vocab_size or None,
    }.items():
        keys.put(key, U32, count)


class Dialect:
    """One engine's way of storing a draft. A subclass is a table of where it departs."""

    name: ClassVar[str]
    architectures: ClassVar[tuple[str, ...]]
    # Role to tensor name, with `{}` for an index.
    names: ClassVar[Mapping[str, str]]
    block_size_key: ClassVar[str]
    mask_key: ClassVar[str]
    layer_ids_key: ClassVar[str]
    # 1 where the file counts layer inputs, 0 where it counts outputs.
    layer_id_offset: ClassVar[int]
    required_keys: ClassVar[tuple[str, ...]] = (CONTEXT, EPSILON, TOKENS)
    # Patterns of tensor names that the engine computes with and we do not, and their feature.
    unsupported: ClassVar[Mapping[str, str]] = {}
    # The roles, without their layer, whose `.scale` tensor the engine applies.
    scaled_roles: ClassVar[frozenset[str]] = frozenset()
    writable: ClassVar[bool] = True
    has_tokenizer: ClassVar[bool] = True
    # Whether an embedding without a head serves as the head too.
    ties_head: ClassVar[bool] = False
    # Whether a false causal flag comes from the checkpoint, and not from the converter's habit.
    trusts_causal_flag: ClassVar[bool] = False

    def matches(self, header: Header) -> bool:
        """Whether `header` is in this dialect."""
        return header.metadata.get(ARCHITECTURE) in self.architectures

    def tensor_name(self, role: str) -> str:
        """The name of `role` in a file."""
        name = rename(role, self.names)
        if name is None:
            raise KeyError(role)
        return name

    def tensor_names(self, spec: DraftSpec) -> dict[str, str]:
        """Role to name, for every tensor of `spec`."""
        scorer = lattice_names(spec.lattice, len(spec.layers)) if spec.lattice else {}
        return {role: scorer.get(role) or self.tensor_name(role) for role in tensor_shapes(spec)}

    def applies_scale(self, role: str) -> bool:
        """Whether the engine multiplies this tensor by its `.scale`."""
        return re.sub(r"^(layers|lattice)\.\d+\.", "", role) in self.scaled_roles

    @cached_property
    def _roles(self) -> dict[str, str]:
        return {name: role for role, name in self.names.items()}

    def find_roles(self, keys: KeyReader) -> dict[str, TensorInfo]:
        """The file's tensors that have a role."""
        tensors = keys.header.tensors
        scorer = {}
        if lattice := read_lattice(keys):
            scorer = lattice_names(lattice, keys.count(LAYERS, limits.LAYERS) or 0)
        roles = {name: role for role, name in scorer.items()} | {EXTRA_HEAD: "head"}
        found = {}
        # The extra head comes last, and so takes the other one's place.
        for name in sorted(tensors, key=EXTRA_HEAD.__eq__):
            if role := roles.get(name) or rename(name, self._roles):
                tensor = tensors[name]
                found[role] = (
                    tensor if stays_f32(role, tensor.shape) else with_scale(tensor, tensors)
                )
        if self.ties_head and "embedding" in found and not keys.flag(_BORROWS_HEAD):
            found.setdefault("head", found["embedding"])
        return found

    def metadata(
        self, spec: DraftSpec, provenance: Provenance, tokenizer: Header | None
    ) -> dict[str, Entry]:
        """All keys of a file but its `general.file_type`; the tokenizer is that of `tokenizer`."""
        keys = KeyWriter(self.architecture_for(spec))
        keys.put("general.type", STRING, "model")
        # The least version whose readers know every key that changes this draft's maths.
        version = 2 if spec.after_final_norm else 1
        write_provenance(keys, provenance, self.name, version)
        self.write(keys, spec)
        copied = tokenizer_entries(tokenizer) if tokenizer and self.has_tokenizer else {}
        return keys.entries | {key: e for key, e in copied.items() if key not in keys.entries}

    def architecture_for(self, spec: DraftSpec) -> str:
        """The architecture name under which `spec` is written."""
        return self.architectures[0]

    def causal_flag(self, spec: DraftSpec) -> bool:
        """The one flag that stands for all layers."""
        return all(layer.causal for layer in spec.layers)

    def write(self, keys: KeyWriter, spec: DraftSpec) -> None:
        """Set the keys that describe `spec`."""
        write_sizes(keys, spec)
        keys.put(self.block_size_key, U32, spec.block_size)
        keys.put(self.mask_key, U32, spec.mask_token_id)
        stored_ids = [layer + self.layer_id_offset for layer in spec.target_layer_ids]
        keys.put(self.layer_ids_key, I32, stored_ids)
        keys.put(EPSILON, F32, spec.rms_eps)
        write_rope(keys, spec)
        write_layers(keys, spec.layers, self.causal_flag(spec), self.trusts_causal_flag)
        for field, key in _FACTORS.items():
            if (value := getattr(spec, field)) != getattr(DraftSpec, field):
                keys.put(key, F32, value)
        if spec.activation != "silu":
            stored = {ours: theirs for theirs, ours in _ACTIVATIONS.items()}
            keys.put(_ACTIVATION, STRING, stored[spec.activation])
        if conv := spec.conv:
            for key, size in zip(_CONVOLUTION, (conv.kernel_size, conv.group_size), strict=True):
                keys.put(key, U32, size)
        if selector := spec.selector:
            for key, size in zip(_SELECTOR, (selector.rank, selector.top_k), strict=True):
                keys.put(key, U32, size)
        if spec.lattice:
            write_lattice(keys, spec.lattice)
        if spec.after_final_norm:
            keys.put(_AFTER_FINAL_NORM, BOOL, True)
        if spec.markov or spec.sample_from_anchor:
            keys.put(_FROM_ANCHOR, BOOL, spec.sample_from_anchor)
        if spec.markov:
            keys.put(".has_confidence_head", BOOL, spec.markov.confidence != "none")
        if spec.laguna:
            keys.put(LAGUNA, BOOL, True)
        if self.ties_head and spec.own_embedding and not spec.own_head:
            keys.put(_BORROWS_HEAD, BOOL, True)

    def read(self, keys: KeyReader, tensors: Mapping[str, TensorInfo]) -> DraftSpec:
        """The draft that a file describes. A size at fault reads as 0, and `keys` notes it."""
        keys.require(HIDDEN, LAYERS, FFN, HEADS, self.layer_ids_key, *self.required_keys)
        hidden = keys.count(HIDDEN, limits.WIDTH) or 0
        count = keys.count(LAYERS, limits.LAYERS) or 0
        # Qwen3's default. Only lucebox's files may lack the key, and it changes no result.
        context = keys.count(CONTEXT, limits.POSITIONS) or 32768
        heads, kv_heads, head_size = _read_heads(keys, count, hidden)
        rope, sliding_rope = read_rope(keys, count, head_size, context)
        ffn = uniform_count(keys, FFN, count, limits.WIDTH, "FFN width", Defect.KEY_VALUE)
        keys.assume(self.block_size_key, 16, "block_size")
        if self.mask_key not in keys:
            message = f"the mask id is missing: no {keys.full(self.mask_key)}"
            keys.fault(Defect.MASK, message, "mask_token_id")
        stored_ids = keys.items(self.layer_ids_key, 1, limits.LAYERS, I32, U32) or ()
        factors = {field: keys.real(key, zero_is_unset=True) for field, key in _FACTORS.items()}
        markov = _read_markov(tensors, hidden)
        from_anchor = keys.flag(_FROM_ANCHOR)
        layer_roles = {role.rpartition(".")[2] for role in tensors if role.startswith("layers.")}
        selects = any(role.startswith("selector.") for role in tensors)
        conv = (
            _read_convolution(keys, hidden) if selects or "attn_conv_base" in layer_roles else None
        )
        capture_norms = "capture_norm.0" in tensors
        laguna = bool(keys.flag(LAGUNA)) or (capture_norms and "head_gate" in layer_roles)
        post_norms = bool({"attn_post_norm", "ffn_post_norm"} & layer_roles)
        return DraftSpec(
            hidden_size=hidden,
            ffn_size=ffn or 0,
            head_count=heads,
            kv_head_count=kv_heads,
            head_size=head_size,
            vocab_size=_read_vocab_size(keys, tensors),
            context_length=context,
            rms_eps=keys.real(EPSILON) or 1e-6,
            block_size=keys.count(self.block_size_key, limits.BLOCK_SIZE, least=2) or 16,
            mask_token_id=keys.count(self.mask_key, least=0) or 0,
            target_layer_ids=tuple(layer - self.layer_id_offset for layer in stored_ids),
            layers=read_layers(keys, count, self.trusts_causal_flag),
            rope=rope,
            sliding_rope=sliding_rope,
            rope_sections=read_sections(keys),
            backbone_theta=factors["backbone_theta"],
            activation=_read_activation(keys),
            attention_bias=any(role.endswith("_bias") for role in layer_roles),
            sinks="sinks" in layer_roles,
            attention_scale=factors["attention_scale"],
            value_scale=factors["value_scale"] or 1.0,
            embedding_scale=factors["embedding_scale"] or 1.0,
            logit_scale=factors["logit_scale"] or 1.0,
            softcap=factors["softcap"],
            own_embedding="embedding" in tensors,
            own_head="head" in tensors,
            draft_vocab_size=tensors["d2t"].shape[-1] if "d2t" in tensors else None,
            sample_from_anchor=bool(markov) if from_anchor is None else from_anchor,
            laguna=laguna,
            selector=_read_selector(keys, conv) if conv and selects else None,
            markov=markov,
            lattice=read_lattice(keys),
            convolution=None if selects else conv,
            rope_factors="rope_factors" in tensors,
            unrotated_layers=read_unrotated(keys, count),
            capture_norms=capture_norms and not laguna,
            post_norms=post_norms,
            layer_scales="output_scale" in layer_roles,
            value_from_key=post_norms and "v" not in layer_roles,
            after_final_norm=bool(keys.flag(_AFTER_FINAL_NORM)),
        )


def _read_heads(keys: KeyReader, layer_count: int, hidden: int) -> tuple[int, int, int]:
    """The head count, the KV head count and the head size."""

    def read(key: str, what: str, default: int) -> int:
        if key not in keys:
            return default
        defect = Defect.UNEVEN_QUERY_HEADS if key == HEADS else Defect.UNEVEN_HEADS
        return uniform_count(keys, key, layer_count, limits.HEADS, what, defect) or 0

    heads = read(HEADS, "head count", 0)
    kv_heads = read(KV_HEADS, "KV head count", heads)
    implied = hidden // heads if heads else 0
    size = read(KEY_SIZE, "K head size", implied)
    value_size = read(VALUE_SIZE, "V head size", size)
    if heads and hidden and KEY_SIZE not in keys:
        keys.within("the head size", size, 2, limits.HEADS)
    if size and value_size and value_size != size:
        message = f"layer 0 has V head size {value_size} and K head size {size}"
        keys.fault(Defect.UNEVEN_HEADS, message)
    if kv_heads and heads % kv_heads:
        keys.fault(Defect.KEY_VALUE, f"{heads} heads cannot share {kv_heads} KV heads evenly")
    for key in (KEY_SIZE, VALUE_SIZE):
        if keys.is_array(key):
            keys.count(key)  # Loaders take these two only as scalars.
        if (sliding_size := keys.count(key + "_swa")) not in (None, size):
            layers = read_layers(keys, layer_count, trust_false=False)
            for index in (i for i, layer in enumerate(layers) if layer.window):
                message = f"layer {index} (sliding) has head size {sliding_size}, not {size}"
                keys.fault(Defect.UNEVEN_HEADS, message)
    return heads, kv_heads, size


def _read_vocab_size(keys: KeyReader, tensors: Mapping[str, TensorInfo]) -> int:
    by_token = ("embedding", "markov.w1", "selector.predecessor")
    rows = next((tensors[role].shape[0] for role in by_token if role in tensors), 0)
    return len(keys.array(TOKENS, STRING) or ()) or keys.count(VOCAB, limits.ARRAY_ITEMS) or rows


def _read_activation(keys: KeyReader) -> Activation:
    name = keys.text(_ACTIVATION) or "silu"
    if name not in _ACTIVATIONS:
        defect = Defect.UNSUPPORTED if name == "swigluoai" else Defect.KEY_VALUE
        keys.fault(defect, f"the activation {name!r}")
    return _ACTIVATIONS.get(name, "silu")


def _read_convolution(keys: KeyReader, hidden: int) -> Convolution:
    keys.require(*_CONVOLUTION)
    conv = Convolution(*(keys.count(key, limits.WIDTH) or 1 for key in _CONVOLUTION))
    if hidden % conv.group_size:
        message = f"convolution groups of {conv.group_size} do not divide the width {hidden}"
        keys.fault(Defect.KEY_VALUE, message)
    return conv


def _read_selector(keys: KeyReader, conv: Convolution) -> Selector:
    keys.require(*_SELECTOR)
    rank, top_k = (keys.count(key, limits.WIDTH) or 1 for key in _SELECTOR)
    return Selector(conv.kernel_size, conv.group_size, rank, top_k)


def _read_markov(tensors: Mapping[str, TensorInfo], hidden: int) -> Markov | None:
    table = tensors.get("markov.w1") or tensors.get("markov.w2")
    if table is None:
        return None
    confidence: Literal["none", "hidden", "hidden+markov"] = "none"
    if "confidence" in tensors:
        confidence = "hidden" if tensors["confidence"].shape[-1] == hidden else "hidden+markov"
    if "markov.joint" in tensors:
        return Markov(table.shape[-1], "rnn", confidence)
    return Markov(table.shape[-1], "gated" if "markov.gate" in tensors else "vanilla", confidence)
