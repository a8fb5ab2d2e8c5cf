"""The tensors that a `DraftSpec` calls for, by role."""

from ..gguf.tensor_types import Shape
from .spec import DraftSpec, Lattice, Markov

# What LiLiCorr's scorer is told of each candidate's probability and rank.
CANDIDATE_STATS = 5
# Matrices that graphs add instead of multiplying by, or that are too narrow for a block.
_F32_MATRICES = ("lattice.slots", "lattice.ranks", "lattice.stats_up")


def stays_f32(role: str, shape: Shape) -> bool:
    """Whether graphs can take this tensor in no other type."""
    return len(shape) != 2 or role in _F32_MATRICES


def tensor_shapes(spec: DraftSpec) -> dict[str, Shape]:
    """Every role of `spec` with its shape. Per-layer roles read `layers.<i>.<role>`."""
    hidden, vocab = spec.hidden_size, spec.vocab_size
    head_rows = spec.draft_vocab_size or vocab
    shapes: dict[str, Shape] = {"fc": (hidden, spec.feature_size), "feature_norm": (hidden,)}
    if spec.laguna or spec.capture_norms:
        shapes |= {f"capture_norm.{i}": (hidden,) for i in range(len(spec.target_layer_ids))}
    per_layer = _layer_shapes(spec)
    for i in range(len(spec.layers)):
        shapes |= {f"layers.{i}.{role}": shape for role, shape in per_layer.items()}
    shapes["final_norm"] = (hidden,)
    if spec.rope_factors:
        shapes["rope_factors"] = (spec.head_size // 2,)
    if spec.own_embedding:
        shapes["embedding"] = (vocab, hidden)
    if spec.own_head:
        shapes["head"] = (head_rows, hidden)
    if spec.draft_vocab_size:
        shapes["d2t"] = (head_rows,)
    if spec.selector:
        shapes["selector.predecessor"] = shapes["selector.successor"] = (vocab, spec.selector.rank)
        shapes["selector.hidden"] = (spec.selector.rank, hidden)
    if spec.markov:
        shapes |= _markov_shapes(spec.markov, hidden, vocab, head_rows)
    if spec.lattice:
        shapes |= _lattice_shapes(spec.lattice, hidden, spec.block_size - 1)
    return shapes


def plain_layer_shapes(
    hidden: int, ffn: int, queries: int, keys: int, head: int
) -> dict[str, Shape]:
    """Those of a Qwen3 layer, in which all heads have `queries` and `keys` values together."""
    return {
        "attn_norm": (hidden,),
        "q": (queries, hidden),
        "k": (keys, hidden),
        "v": (keys, hidden),
        "o": (hidden, queries),
        "q_norm": (head,),
        "k_norm": (head,),
        "ffn_norm": (hidden,),
        "gate": (ffn, hidden),
        "up": (ffn, hidden),
        "down": (hidden, ffn),
    }


def _layer_shapes(spec: DraftSpec) -> dict[str, Shape]:
    hidden, head = spec.hidden_size, spec.head_size
    queries, keys = spec.head_count * head, spec.kv_head_count * head
    shapes = plain_layer_shapes(hidden, spec.ffn_size, queries, keys, head)
    if spec.value_from_key:
        del shapes["v"]
    if spec.attention_bias:
        shapes |= {f"{role}_bias": shapes[role][:1] for role in "qkvo" if role in shapes}
    if spec.post_norms:
        shapes["attn_post_norm"] = shapes["ffn_post_norm"] = (hidden,)
    if spec.layer_scales:
        shapes["output_scale"] = (1,)
    if spec.sinks:
        shapes["sinks"] = (spec.head_count,)
    if spec.laguna:
        shapes["head_gate"] = (spec.head_count, hidden)
    if conv := spec.conv:
        for sublayer in ("attn", "ffn"):
            shapes[f"{sublayer}_conv_base"] = (2, conv.kernel_size, hidden)
            taps = 2 * conv.kernel_size * (hidden // conv.group_size)
            shapes[f"{sublayer}_conv_proj"] = (taps, hidden)
    return shapes


def _markov_shapes(markov: Markov, hidden: int, vocab: int, head_rows: int) -> dict[str, Shape]:
    rank = markov.rank
    shapes: dict[str, Shape] = {"markov.w1": (vocab, rank), "markov.w2": (head_rows, rank)}
    if markov.kind == "gated":
        shapes |= {"markov.gate": (rank, hidden + rank), "markov.gate_bias": (rank,)}
    if markov.kind == "rnn":
        shapes |= {"markov.joint": (3 * rank, 2 * rank + hidden), "markov.joint_bias": (3 * rank,)}
    if markov.confidence != "none":
        width = hidden + (rank if markov.confidence == "hidden+markov" else 0)
        shapes |= {"confidence": (1, width), "confidence_bias": (1,)}
    return shapes


def _lattice_shapes(lattice: Lattice, hidden: int, slots: int) -> dict[str, Shape]:
    width, nodes = lattice.hidden_size, slots * lattice.top_k
    linears: dict[str, Shape] = {
        **({"token": (width, hidden)} if width != hidden else {}),
        "hidden": (width, hidden),
        "context": (width, hidden),
        "stats_norm": (CANDIDATE_STATS,),
        "stats_up": (width, CANDIDATE_STATS),
        "stats_down": (width, width),
        "factor": (width, 3 * width),
        **dict.fromkeys(("incoming", "outgoing", "anchor"), (lattice.factor_size, width)),
    }
    shapes: dict[str, Shape] = {
        "slots": (slots, width),
        "ranks": (lattice.top_k, width),
        "attention": (lattice.head_count, nodes, nodes),
        "final_norm": (width,),
        "anchor_norm": (width,),
    }
    for i in range(lattice.layer_count):
        shapes[f"{i}.attn_norm"] = shapes[f"{i}.ffn_norm"] = (width,)
        linears[f"{i}.qkv"], linears[f"{i}.o"] = (3 * width, width), (width, width)
        linears[f"{i}.up"] = (lattice.ffn_size, width)
        linears[f"{i}.down"] = (width, lattice.ffn_size)
    shapes |= linears | {f"{role}_bias": shape[:1] for role, shape in linears.items()}
    return {f"lattice.{role}": shape for role, shape in shapes.items()}
