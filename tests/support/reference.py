"""The draft's forward pass in plain float64: no cache, no padding, every feature."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Proposal:
    """A block's guesses, one row each, over the target's vocabulary.

    `logits` include DSpark's previous-token term along the greedy chain and `block_logits` do not;
    for other drafts they are equal. Ids outside a reduced vocabulary score minus infinity.
    `confidence` is what DSpark's head, or LiLiCorr's scorer, makes of each guess.
    """

    tokens: list[int]
    logits: np.ndarray
    block_logits: np.ndarray
    confidence: np.ndarray | None = None


def propose(spec, weights, embedding, head, features, positions, anchor, width, *, position=None):
    """Guess from a block of `width` slots, its anchor at `position` or just after the last row.

    `embedding` and `head` are the target's, and serve where the draft has none of its own.
    """
    w = {role: np.asarray(values, np.float64) for role, values in weights.items()}
    positions = np.asarray(positions, np.int64)
    start = positions[-1] + 1 if position is None else position
    slots = spec.block_size if spec.lattice else width
    key_positions = np.concatenate([positions, start + np.arange(slots)])

    context = _context(spec, w, np.asarray(features, np.float64))
    table = np.asarray(w["embedding"] if spec.own_embedding else embedding, np.float64)
    table = table * spec.embedding_scale
    x = table[[anchor] + [spec.mask_token_id] * (slots - 1)]
    for i, layer in enumerate(spec.layers):
        own = {role.removeprefix(f"layers.{i}."): values for role, values in w.items()}
        still = i in spec.unrotated_layers
        x = _layer(spec, layer, own, x, context, key_positions, still) * own.get("output_scale", 1)
    block = _rms(spec, x, w["final_norm"])
    hidden = block[0 if spec.sample_from_anchor else 1 :]

    scores = hidden @ (w["head"] if spec.own_head else head).T * spec.logit_scale
    if spec.softcap:
        scores = spec.softcap * np.tanh(scores / spec.softcap)
    logits = _over_vocabulary(spec, w, scores, -np.inf)
    if spec.markov:
        return _markov_chain(spec, w, block, logits, anchor)
    if spec.lattice:
        scorer = {role.removeprefix("lattice."): values for role, values in w.items()}
        tokens, chosen = _lattice_path(spec, scorer, table, hidden, logits, context[-1])
        kept = slice(width - 1)
        return Proposal(tokens[kept], logits[kept], logits[kept], chosen[kept])
    if spec.selector:
        return Proposal(_selected_chain(spec, w, hidden, logits, anchor), logits, logits)
    return Proposal(logits.argmax(-1).tolist(), logits, logits)


def _rms(spec, x, weight):
    return weight * x / np.sqrt(np.mean(x * x, -1, keepdims=True) + spec.rms_eps)


def _sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def _linear(w, role, x):
    return x @ w[role].T + w.get(f"{role}_bias", 0.0)


_ACTIVATIONS = {
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}


def _context(spec, w, features):
    if spec.laguna or spec.capture_norms:
        parts = np.split(features, len(spec.target_layer_ids), axis=1)
        features = np.hstack([_rms(spec, x, w[f"capture_norm.{i}"]) for i, x in enumerate(parts)])
    return _rms(spec, _linear(w, "fc", features), w["feature_norm"])


def _layer(spec, layer, w, x, context, key_positions, still):
    if spec.laguna:
        context = _rms(spec, context, w["attn_norm"])

    def attention(u):
        return _attention(spec, layer, w, u, np.vstack([context, u]), key_positions, still)

    def feed_forward(u):
        gate = _ACTIVATIONS[spec.activation](_linear(w, "gate", u))
        return _linear(w, "down", gate * _linear(w, "up", u))

    for name, sublayer in (("attn", attention), ("ffn", feed_forward)):
        u = _rms(spec, x, w[f"{name}_norm"])
        if conv := spec.conv:
            dynamic = _linear(w, f"{name}_conv_proj", u).reshape(len(u), 2, conv.kernel_size, -1)
            taps = w[f"{name}_conv_base"] + np.repeat(dynamic, conv.group_size, axis=-1)
            y = _convolve(sublayer(_convolve(u, taps[:, 0])), taps[:, 1])
        else:
            y = sublayer(u)
        x = x + (_rms(spec, y, w[f"{name}_post_norm"]) if spec.post_norms else y)
    return x


def _convolve(rows, taps):
    """`taps[t, k]` weighs the row k slots before slot t."""
    return np.array(
        [sum(tap * rows[t - k] for k, tap in enumerate(taps[t][: t + 1])) for t in range(len(rows))]
    )


def _attention(spec, layer, w, block, rows, key_positions, still):
    def heads(role, x):
        return _linear(w, role, x).reshape(len(x), -1, spec.head_size)

    rope, query_positions = spec.rope_of(layer), key_positions[-len(block) :]
    q, k = _rms(spec, heads("q", block), w["q_norm"]), _rms(spec, heads("k", rows), w["k_norm"])
    if not still:
        factors = w.get("rope_factors", np.ones(spec.head_size))[: rope.dims // 2]
        q, k = _rotate(rope, factors, q, query_positions), _rotate(rope, factors, k, key_positions)
    v = _rms(spec, heads("k", rows), 1) if spec.value_from_key else heads("v", rows)
    v = v * spec.value_scale
    k, v = (np.repeat(x, spec.head_count // spec.kv_head_count, axis=1) for x in (k, v))

    scores = np.einsum("qhd,khd->hqk", q, k) * (spec.attention_scale or spec.head_size**-0.5)
    behind = query_positions[:, None] - key_positions
    if layer.causal:
        scores[:, behind < 0] = -np.inf
    if layer.window:
        scores[:, abs(behind) >= layer.window] = -np.inf
    log_total = np.logaddexp.reduce(scores, axis=-1, keepdims=True)
    if spec.sinks:
        log_total = np.logaddexp(log_total, w["sinks"][:, None, None])
    mixed = np.einsum("hqk,khd->qhd", np.exp(scores - log_total), v)
    if spec.laguna:
        mixed *= np.logaddexp(0, _linear(w, "head_gate", block))[:, :, None]
    return _linear(w, "o", mixed.reshape(len(block), -1))


def _rotate(rope, factors, x, positions):
    half = rope.dims // 2
    angles = positions[:, None, None] * _frequencies(rope) / factors
    turned = (x[..., :half] + 1j * x[..., half : rope.dims]) * np.exp(1j * angles)
    if rope.yarn:
        turned *= rope.yarn.attention_factor
    return np.concatenate([turned.real, turned.imag, x[..., rope.dims :]], axis=-1)


def _frequencies(rope):
    pairs = np.arange(rope.dims // 2)
    slowed = 1.0
    if yarn := rope.yarn:
        low, high = (
            rope.dims / 2 * math.log(yarn.original_context / (math.tau * turns), rope.theta)
            for turns in (yarn.beta_fast, yarn.beta_slow)
        )
        if yarn.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, rope.dims - 1)
        slowed = np.clip((pairs - low) / (high - low or 1e-3), 0, 1)
    return rope.theta ** (-2 * pairs / rope.dims) * (1 - slowed + slowed / rope.factor)


def _over_vocabulary(spec, w, scores, elsewhere):
    if not spec.draft_vocab_size:
        return scores
    spread = np.full((*scores.shape[:-1], spec.vocab_size), elsewhere)
    spread[..., w["d2t"].astype(np.int64)] = scores
    return spread


def _selected_chain(spec, w, hidden, logits, anchor):
    chain = [anchor]
    for h, row in zip(_linear(w, "selector.hidden", hidden), logits, strict=True):
        candidates = np.argsort(-row)[: spec.selector.top_k]
        fit = w["selector.successor"][candidates] @ (w["selector.predecessor"][chain[-1]] * h)
        chain.append(int(candidates[np.argmax(row[candidates] + fit)]))
    return chain[1:]


def _markov_chain(spec, w, block, block_logits, anchor):
    markov = spec.markov
    chain, logits, confidence = [anchor], block_logits.copy(), []

    def recur(state, previous, h):
        joint = _linear(w, "markov.joint", np.concatenate([state, previous, h]))
        keep, new, out = np.split(joint, 3)
        return _sigmoid(keep) * state + (1 - _sigmoid(keep)) * np.tanh(new), np.tanh(out)

    state = np.zeros(markov.rank)
    if markov.kind == "rnn" and not spec.sample_from_anchor:
        state, _ = recur(state, w["markov.w1"][anchor], block[0])
    for h, row in zip(block[-len(logits) :], logits, strict=True):
        memory = previous = w["markov.w1"][chain[-1]]
        both = np.concatenate([h, previous])
        if markov.kind == "gated":
            memory = _sigmoid(_linear(w, "markov.gate", both)) * previous
        elif markov.kind == "rnn":
            state, memory = recur(state, previous, h)
        row += _over_vocabulary(spec, w, _linear(w, "markov.w2", memory), 0.0)
        chain.append(int(row.argmax()))
        if markov.confidence != "none":
            seen = h if markov.confidence == "hidden" else both
            confidence.append(_sigmoid(_linear(w, "confidence", seen)[0]))
    return Proposal(chain[1:], logits, block_logits, np.array(confidence) if confidence else None)


def _softmax(x):
    return np.exp(x - np.logaddexp.reduce(x, axis=-1, keepdims=True))


def _lattice_path(spec, w, table, hidden, logits, newest):
    """LiLiCorr's greedy path, and the probability that its scorer gives each step."""
    lattice, silu = spec.lattice, _ACTIVATIONS["silu"]
    ids = np.argsort(-logits)[:, : lattice.top_k]
    p = np.take_along_axis(_softmax(logits), ids, 1)
    rank = np.broadcast_to(np.arange(lattice.top_k), p.shape)
    stats = np.stack([np.log(p), p, np.log(p / p[:, :1]), rank / rank.max(), rank == 0], -1)
    stats = (stats - stats.mean(-1, keepdims=True)) / np.sqrt(stats.var(-1, keepdims=True) + 1e-5)
    stats = stats * w["stats_norm"] + w["stats_norm_bias"]
    x = _linear(w, "token", table[ids]) if "token" in w else table[ids]
    x = x + _linear(w, "stats_down", silu(_linear(w, "stats_up", stats))) + w["ranks"]
    x = (x + (_linear(w, "hidden", hidden) + w["slots"])[:, None]).reshape(ids.size, -1)
    for i in range(lattice.layer_count):
        packed = _linear(w, f"{i}.qkv", _rms(spec, x, w[f"{i}.attn_norm"]))
        q, k, v = packed.reshape(ids.size, 3, lattice.head_count, -1).transpose(1, 2, 0, 3)
        mixed = _softmax(q @ k.mT / math.sqrt(q.shape[-1]) + w["attention"]) @ v
        x = x + _linear(w, f"{i}.o", np.hstack(mixed))
        inner = silu(_linear(w, f"{i}.up", _rms(spec, x, w[f"{i}.ffn_norm"])))
        x = x + _linear(w, f"{i}.down", inner)
    x = _rms(spec, x, w["final_norm"])
    anchor = _rms(spec, _linear(w, "context", newest), w["anchor_norm"])
    x = silu(_linear(w, "factor", np.hstack([x, np.broadcast_to(anchor, x.shape), x * anchor])))

    def unit(role, rows):
        rows = _linear(w, role, rows)
        return rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), lattice.vector_eps)

    incoming, outgoing = (unit(r, x).reshape(*ids.shape, -1) for r in ("incoming", "outgoing"))
    previous, tokens, chosen = unit("anchor", anchor), [], []
    for slot, candidates in enumerate(ids):
        scores = _softmax(lattice.logit_scale * incoming[slot] @ previous)
        tokens.append(int(candidates[scores.argmax()]))
        chosen.append(scores.max())
        previous = outgoing[slot, scores.argmax()]
    return tokens, np.array(chosen)
