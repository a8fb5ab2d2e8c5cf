"""C: the graph contract. Engines build one layer's graph and repeat it, so layers must agree."""

from collections.abc import Iterator

from ...formats.draft.file import DraftFile
from ...formats.draft.spec import DraftSpec, Rope
from ...formats.gguf.faults import Defect, Fault
from ..findings import ALL, IK, LLAMA_CPP, LUCEBOX, OURS, RECONVERT, Finding, Rule

HEADS = Rule(
    "C001",
    "uneven-heads",
    "error",
    "The head count, the KV head count and the K and V head sizes must be the same in every "
    "layer, in the keys and in the tensors' shapes.",
    RECONVERT,
    ALL,
)
ROPE = Rule(
    "C002",
    "uneven-rope",
    "error",
    "RoPE's dimension, base and scale must be the same in every layer, counting the keys that "
    "sliding layers may carry. Other engines rotate all layers alike.",
    RECONVERT,
    ALL,
)
MISSING_NORM = Rule(
    "C003",
    "missing-norm",
    "error",
    "Every layer needs its attention norm, its Q norm and its K norm.",
    RECONVERT,
    ALL,
)
ASYMMETRIC_NORMS = Rule(
    "C004",
    "asymmetric-qk-norms",
    "error",
    "A layer's Q and K norms come as a pair, of one shape.",
    RECONVERT,
    ALL,
)
NORM_BIAS = Rule(
    "C005",
    "norm-bias",
    "error",
    "The norms are RMS norms, and no engine applies a bias to them.",
    RECONVERT,
    ALL - {LUCEBOX},
)
FUSED = Rule(
    "C006",
    "fused-qkv",
    "error",
    "Context rows get keys and values but no queries, so the q, k and v weights and biases "
    "must be separate tensors.",
    RECONVERT,
    ALL - {LUCEBOX},
)
PARTIAL_BIASES = Rule(
    "C007",
    "partial-biases",
    "warning",
    "Separate q, k, v and o biases are allowed, and a checkpoint has them on all four in every "
    "layer or on none. A gap suggests that one was dropped.",
    RECONVERT,
    frozenset({OURS}),
)

_RULE_OF = {
    Defect.UNEVEN_HEADS: HEADS,
    Defect.UNEVEN_ROPE: ROPE,
    Defect.NORM_BIAS: NORM_BIAS,
    Defect.FUSED: FUSED,
}
_NORMS = {"attn_norm": "attention norm", "q_norm": "Q norm", "k_norm": "K norm"}


def describe(draft: DraftFile, fault: Fault) -> Finding | None:
    """The finding for `fault` if it breaks the contract."""
    if fault.defect == Defect.UNEVEN_QUERY_HEADS:  # llama.cpp reads only the first layer's count.
        return HEADS.finding(fault.message, stops=ALL - {LLAMA_CPP})
    if fault.defect in _RULE_OF:
        return _RULE_OF[fault.defect].finding(fault.message)
    if not (fault.role and fault.role.startswith("layers.")):
        return None
    _, layer, part = fault.role.split(".")
    if fault.defect == Defect.MISSING_TENSOR and part in _NORMS:
        return MISSING_NORM.finding(f"layer {layer} has no {_NORMS[part]}: {fault.message}")
    if fault.defect == Defect.MISSING_TENSOR and part.endswith("_bias"):
        message = f"layer {layer} has no {part[0]} bias: {fault.message}"
        return PARTIAL_BIASES.finding(message, stops=ALL - {IK, LUCEBOX})
    if fault.defect == Defect.SHAPE and (heads := _implied_heads(draft, fault.role, part)):
        return HEADS.finding(f"layer {layer} has {heads}: {fault.message}")
    return None


def _implied_heads(draft: DraftFile, role: str, part: str) -> str | None:
    """What a misshapen tensor says about its layer's heads, beside what the keys say."""
    spec, shape = draft.spec, draft.tensors[role].shape
    if part in ("q_norm", "k_norm") and len(shape) == 1:
        return f"{part[0].upper()} head size {shape[0]}, not {spec.head_size}"
    if part not in ("q", "k", "v", "o") or len(shape) != 2:
        return None
    width, hidden = shape[::-1] if part == "o" else shape
    if hidden != spec.hidden_size:
        return None
    what, count = ("KV head", spec.kv_head_count) if part in "kv" else ("head", spec.head_count)
    norm = draft.tensors.get(role[:-1] + "k_norm")
    resized = norm is not None and norm.shape == (width // count,)
    if width % spec.head_size == 0 and not resized:
        return f"{what} count {width // spec.head_size}, not {count}"
    return f"{'V' if part in 'vo' else 'K'} head size {width / count:g}, not {spec.head_size}"


def check(draft: DraftFile) -> Iterator[Finding]:
    """The parts of the contract that compare one tensor or layer with another."""
    yield from _check_rope(draft.spec)
    for layer in range(len(draft.spec.layers)):
        q, k = (draft.tensors.get(f"layers.{layer}.{part}_norm") for part in "qk")
        if (q and q.shape) != (k and k.shape):
            seen = [f"of shape {list(norm.shape)}" if norm else "absent" for norm in (q, k)]
            message = f"layer {layer} has its Q norm {seen[0]} and its K norm {seen[1]}"
            yield ASYMMETRIC_NORMS.finding(message)


def _rope_facts(rope: Rope) -> dict[str, str]:
    scale = f"{rope.factor:.10g}" + (f" with {rope.yarn}" if rope.yarn else "")
    return {"dimension": str(rope.dims), "base": f"{rope.theta:.10g}", "scale": scale}


def _check_rope(spec: DraftSpec) -> Iterator[Finding]:
    facts = [_rope_facts(spec.rope_of(layer)) for layer in spec.layers]
    for layer, own in enumerate(facts):
        for what, value in own.items():
            if value != facts[0][what]:
                message = f"layer {layer} has RoPE {what} {value}, layer 0 has {facts[0][what]}"
                # Such a file loads everywhere; the feature matrix says who gets it wrong.
                yield Finding(ROPE.code, ROPE.severity, message, ROPE.fix)
