"""The tensors that a `DraftSpec` calls for, by role."""

from .spec import DraftSpec, Markov, Shape


def tensor_shapes(spec: DraftSpec) -> dict[str, Shape]:
    """Every role of `spec` with its shape. Per-layer roles read `layers.<i>.<role>`."""
    hidden, vocab = spec.hidden_size, spec.vocab_size
    head_rows = spec.draft_vocab_size or vocab
    shapes: dict[str, Shape] = {"fc": (hidden, spec.feature_size), "feature_norm": (hidden,)}
    if spec.laguna:
        shapes |= {f"capture_norm.{i}": (hidden,) for i in range(len(spec.target_layer_ids))}
    per_layer = _layer_shapes(spec)
    for i in range(len(spec.layers)):
        shapes |= {f"layers.{i}.{role}": shape for role, shape in per_layer.items()}
    shapes["final_norm"] = (hidden,)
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
    return shapes


def _layer_shapes(spec: DraftSpec) -> dict[str, Shape]:
    hidden, head = spec.hidden_size, spec.head_size
    queries, keys = spec.head_count * head, spec.kv_head_count * head
    shapes: dict[str, Shape] = {
        "attn_norm": (hidden,),
        "q": (queries, hidden),
        "k": (keys, hidden),
        "v": (keys, hidden),
        "o": (hidden, queries),
        "q_norm": (head,),
        "k_norm": (head,),
        "ffn_norm": (hidden,),
        "gate": (spec.ffn_size, hidden),
        "up": (spec.ffn_size, hidden),
        "down": (hidden, spec.ffn_size),
    }
    if spec.attention_bias:
        shapes |= {f"{role}_bias": shapes[role][:1] for role in "qkvo"}
    if spec.sinks:
        shapes["sinks"] = (spec.head_count,)
    if spec.laguna:
        shapes["head_gate"] = (spec.head_count, hidden)
    if conv := spec.selector:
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
