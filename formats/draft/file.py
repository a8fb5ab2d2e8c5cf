"""A draft GGUF in any dialect, read into `DraftSpec` and tensors by role."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from gguf import GGMLQuantizationType as Type

from .. import limits
from ..errors import DFlashError, RoleError, shell_word
from ..gguf.faults import Defect, Fault
from ..gguf.header import DOWNLOAD_AGAIN, Header, TensorInfo
from ..gguf.keys import ARCHITECTURE, KeyReader
from ..gguf.tensor_types import Shape
from ..gguf.tokenizer_keys import TOKENS, Vocabulary, read_vocabulary
from .dialects import DIALECTS, Dialect, Provenance, detect_dialect
from .dialects.forks import CAPTURE_COUNT, Fork
from .dialects.names import EXTRA_HEAD
from .dialects.per_layer import CAUSAL
from .dialects.provenance import read_provenance
from .dialects.rope import hides_attention_factor
from .inventory import stays_f32, tensor_shapes
from .other_ggufs import refuse_other_kind
from .spec import DraftSpec

# ggml can store these, but cannot multiply by them or look rows up in them.
NOT_WEIGHTS = frozenset({Type.I8, Type.I16, Type.I32, Type.I64, Type.F64, Type.Q8_1, Type.Q8_K})

_OTHER_BACKBONES = {
    ".hyper_connection.count": "a DeepSeek-V4 backbone",
    ".attention.kv_lora_rank": "an MLA backbone",
}
# Patterns of the tensor names, in any dialect, that other engines compute with.
_OTHER_FEATURES = {
    r".*log_snr.*": "log-SNR conditioning",
    r".*_exps\..*": "a mixture-of-experts backbone",
    r".*\.scale": "per-tensor scales other than one F32 for a matrix",
}
# Whatever a dialect calls itself, it lists the captured layers under one of these.
_CAPTURE_KEYS = (".target_layers", ".target_layer_ids", ".capture_layer_ids")
_FEATURE_OF_ROLE = {
    "head_gate": "Laguna's attention gates",
    "conv": "DFlash2's convolutions",
    "lattice": "LiLiCorr's scorer",
    "markov": "DSpark's Markov head",
    "confidence": "DSpark's confidence head",
}


@dataclass(frozen=True)
class Stated:
    """How a file puts things that engines read less generously than we do."""

    block_size: bool
    causal_flag: bool
    lacks_capture_count: bool
    # YaRN's attention factor stands only in a key that loaders skip.
    hidden_attention_factor: bool
    extra_head: bool
    # A matrix has a `.scale` that the dialect's own engine does not apply.
    unapplied_scale: bool


@dataclass(frozen=True, eq=False)
class DraftFile:
    """A draft's description and where its tensors lie."""

    header: Header
    dialect: str
    spec: DraftSpec
    tensors: dict[str, TensorInfo]
    vocabulary: Vocabulary | None
    provenance: Provenance
    stated: Stated
    faults: tuple[Fault, ...]

    @property
    def path(self) -> Path:
        """The file."""
        return self.header.path

    @property
    def paths(self) -> tuple[Path, ...]:
        """A draft is never split."""
        return (self.path,)

    @property
    def sized(self) -> bool:
        """Whether the keys gave every size, so that `spec` can be reasoned about."""
        return _is_sized(self.spec)


def refusal(draft: DraftFile, fault: Fault) -> DFlashError:
    """The error for a draft that cannot be used because of `fault`."""
    if fault.defect == Defect.UNSUPPORTED:
        cause = f"the draft uses {fault.message}, which dflash-gguf does not implement"
        return DFlashError(draft.path, cause, "Run it in the engine that it was made for.")
    if fault.defect == Defect.TRUNCATED:
        return DFlashError(draft.path, fault.message, DOWNLOAD_AGAIN)
    command = f"dflash-gguf validate {shell_word(draft.path)}"
    return DFlashError(draft.path, fault.message, f"Run `{command}` for every fault and its fix.")


def is_draft(header: Header) -> bool:
    """Whether `header` is that of a draft, in a known dialect or not."""
    named = re.search("dflash|dspark", str(header.metadata.get(ARCHITECTURE)))
    return bool(named) or any(key.endswith(_CAPTURE_KEYS) for key in header.entries)


def read_draft(header: Header) -> DraftFile:
    """Read what can be read of a draft, and list its faults."""
    dialect = _require_dialect(header)
    keys = KeyReader(header, header.metadata[ARCHITECTURE])
    provenance = read_provenance(keys)
    for key, feature in _OTHER_BACKBONES.items():
        if header.metadata.get(keys.full(key)):
            cause = f"the draft has {feature}, which dflash-gguf does not implement"
            raise DFlashError(header.path, cause, "Run it in the engine that it was made for.")
    found = dialect.find_roles(keys)
    spec = dialect.read(keys, found)
    vocabulary = read_vocabulary(keys)
    if spec.vocab_size and spec.mask_token_id >= spec.vocab_size:
        message = f"the mask id is {spec.mask_token_id}, and there are {spec.vocab_size} tokens"
        keys.fault(Defect.MASK, message, "mask_token_id")
    _check_heads(keys, spec)
    stated = Stated(
        block_size=dialect.block_size_key in keys,
        causal_flag=header.metadata.get(keys.full(CAUSAL)) is True,
        lacks_capture_count=isinstance(dialect, Fork) and CAPTURE_COUNT not in keys,
        hidden_attention_factor=hides_attention_factor(keys),
        extra_head=EXTRA_HEAD in header.tensors,
        unapplied_scale=any(t.scale and not dialect.applies_scale(r) for r, t in found.items()),
    )
    faults = [*header.layout_faults(), *keys.faults]
    if _is_sized(spec):
        shapes = _expected_shapes(spec, found)
        faults += _tensor_faults(header, dialect.tensor_names(spec), shapes, found)
        faults += _leftover_faults(header, dialect, shapes, found)
        found = {role: _fitted(found[role], shapes[role]) for role in shapes if role in found}
    return DraftFile(
        header, dialect.name, spec, found, vocabulary, provenance, stated, tuple(faults)
    )


def _check_heads(keys: KeyReader, spec: DraftSpec) -> None:
    rows = spec.draft_vocab_size or spec.vocab_size or limits.WIDTH
    if spec.selector:
        keys.within("the selector's top_k", spec.selector.top_k, 1, rows)
    if spec.lattice:
        most = min(rows, limits.CANDIDATES // (spec.block_size - 1))
        keys.within("the scorer's top_k", spec.lattice.top_k, 1, most)
        keys.within("the block size of a LiLiCorr draft", spec.block_size, 2, limits.SCORED_BLOCK)
        if spec.markov or spec.selector or spec.sample_from_anchor:
            keys.fault(Defect.UNSUPPORTED, "LiLiCorr's scorer beside another way to guess")


def _is_sized(spec: DraftSpec) -> bool:
    sizes = (spec.hidden_size, spec.ffn_size, spec.head_count, spec.kv_head_count, spec.head_size)
    return all(sizes) and bool(spec.layers and spec.target_layer_ids)


def _require_dialect(header: Header) -> Dialect:
    if dialect := detect_dialect(header):
        return dialect
    refuse_other_kind([header])
    architecture = str(header.metadata.get(ARCHITECTURE, "nameless"))[:80]
    if not is_draft(header):
        cause = f"this is a {architecture} model, not a DFlash draft"
        fix = "Give a draft that was trained for the target."
        if TOKENS in header.entries:
            fix += " A language model's GGUF is run as it is, as --target or as a small --draft."
        raise RoleError(header.path, cause, fix)
    known = ", ".join(DIALECTS)
    cause = f"this {architecture} draft is in an unsupported dialect: none of the known ({known})"
    fix = "Run it in the engine that it was made for, or convert a DFlash checkpoint of it."
    raise DFlashError(header.path, cause, fix)


def _expected_shapes(spec: DraftSpec, found: dict[str, TensorInfo]) -> dict[str, Shape]:
    shapes = tensor_shapes(spec)
    if "head" in found and not (spec.vocab_size or spec.draft_vocab_size):
        shapes["head"] = (found["head"].shape[0], spec.hidden_size)
    return shapes


def _squeezed(shape: Shape) -> Shape:
    """ggml does not tell [1, n] from [n], and its quantiser drops the 1."""
    return _squeezed(shape[1:]) if len(shape) > 1 and shape[0] == 1 else shape


def _fitted(tensor: TensorInfo, shape: Shape) -> TensorInfo:
    """`tensor` in `shape`, where the two differ only by leading ones."""
    same_values = tensor.shape != shape and _squeezed(tensor.shape) == _squeezed(shape)
    return replace(tensor, shape=shape) if same_values else tensor


def _tensor_faults(
    header: Header, names: dict[str, str], shapes: dict[str, Shape], found: dict[str, TensorInfo]
) -> Iterator[Fault]:
    for role, shape in shapes.items():
        if (tensor := found.get(role)) is None:
            if (name := names[role]) not in header.foreign_tensors:
                yield Fault(Defect.MISSING_TENSOR, f"the tensor {name} is missing", role)
            continue
        if _squeezed(tensor.shape) != _squeezed(shape) or 0 in shape:
            message = (
                f"{tensor.name} has shape {list(tensor.shape)}, and the keys give {list(shape)}"
            )
            yield Fault(Defect.SHAPE, message, role)
        if role == "d2t":
            wanted = None if tensor.type == Type.I64 else "I64"
        elif stays_f32(role, shape):
            wanted = None if tensor.type == Type.F32 else "F32"
        else:
            wanted = "a type for weights" if tensor.type in NOT_WEIGHTS else None
        if wanted:
            yield Fault(
                Defect.TENSOR_TYPE, f"{tensor.name} is {tensor.type.name}, not {wanted}", role
            )
    for type_id in sorted(set(header.foreign_tensors.values())):
        yield Fault(Defect.UNSUPPORTED, f"the tensor type {type_id}")


def _leftover_faults(
    header: Header, dialect: Dialect, shapes: dict[str, Shape], found: dict[str, TensorInfo]
) -> Iterator[Fault]:
    roles = {tensor.name: role for role, tensor in found.items()}
    scales = {tensor.scale.name for tensor in found.values() if tensor.scale}
    patterns = {**dialect.unsupported, **_OTHER_FEATURES}
    features: dict[str, str] = {}
    for name in header.tensors:
        role = roles.get(name, "")
        if role in shapes or name == dialect.tensor_name("head"):
            continue
        # An input scale serves only back ends that quantise activations to 4 bits.
        if name in scales or name.endswith(".input_scale"):
            continue
        feature = next((f for p, f in patterns.items() if re.fullmatch(p, name)), None)
        if feature:
            features.setdefault(feature, name)
        elif name.endswith("norm.bias"):
            yield Fault(Defect.NORM_BIAS, f"{_layer_of(name)}a norm has the bias {name}")
        elif ".attn_qkv." in name:
            yield Fault(Defect.FUSED, f"{_layer_of(name)}{name} fuses q, k and v")
        else:
            part = [f" (part of {f})" for word, f in _FEATURE_OF_ROLE.items() if word in role]
            yield Fault(Defect.UNKNOWN_TENSOR, f"the keys call for no tensor {name}{''.join(part)}")
    for feature, name in features.items():
        yield Fault(Defect.UNSUPPORTED, f"{feature} ({name})")


def _layer_of(name: str) -> str:
    return f"in layer {match[1]}, " if (match := re.match(r"blk\.(\d+)\.", name)) else ""
