"""The draft's forward pass in plain float64: no cache, no padding, every feature."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Proposal:
    """A block's guesses, one row each, over the target's vocabulary.

    `logits` include DSpark's previous-token term along the greedy chain and `block_logits` do not;
    for other drafts they are equal. Ids outside a reduced vocabulary score minus infinity.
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
    key_positions = np.concatenate([positions, start + np.arange(width)])

    context = _context(spec, w, np.asarray(features, np.float64))
    table = w["embedding"] if spec.own_embedding else embedding
    slots = [anchor] + [spec.mask_token_id] * (width - 1)
    x = np.asarray(table[slots], np.float64) * spec.embedding_scale
    for i, layer in enumerate(spec.layers):
        own = {role.removeprefix(f"layers.{i}."): values for role, values in w.items()}
        x = _layer(spec, layer, own, x, context, key_positions)
    hidden = _rms(spec, x, w["final_norm"])[0 if spec.sample_from_anchor else 1 :]

    scores = hidden @ (w["head"] if spec.own_head else head).T * spec.logit_scale
    if spec.softcap:
        scores = spec.softcap * np.tanh(scores / spec.softcap)
    logits = _over_vocabulary(spec, w, scores, -np.inf)
    if spec.markov:
        return _markov_chain(spec, w, hidden, logits, anchor)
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
    if spec.laguna:
        parts = np.split(features, len(spec.target_layer_ids), axis=1)
        features = np.hstack([_rms(spec, x, w[f"capture_norm.{i}"]) for i, x in enumerate(parts)])
    return _rms(spec, _linear(w, "fc", features), w["feature_norm"])


def _layer(spec, layer, w, x, context, key_positions):
    if spec.laguna:
        context = _rms(spec, context, w["attn_norm"])

    def attention(u):
        return _attention(spec, layer, w, u, np.vstack([context, u]), key_positions)

    def feed_forward(u):
        gate = _ACTIVATIONS[spec.activation](_linear(w, "gate", u))
        return _linear(w, "down", gate * _linear(w, "up", u))

    for name, sublayer in (("attn", attention), ("ffn", feed_forward)):
        u = _rms(spec, x, w[f"{name}_norm"])
        if conv := spec.selector:
            dynamic = _linear(w, f"{name}_conv_proj", u).reshape(len(u), 2, conv.kernel_size, -1)
            taps = w[f"{name}_conv_base"] + np.repeat(dynamic, conv.group_size, axis=-1)
            x = x + _convolve(sublayer(_convolve(u, taps[:, 0])), taps[:, 1])
        else:
            x = x + sublayer(u)
    return x


def _convolve(rows, taps):
    """`taps[t, k]` weighs the row k slots before slot t."""
    return np.array(
        [sum(tap * rows[t - k] for k, tap in enumerate(taps[t][: t + 1])) for t in range(len(rows))]
    )


def _attention(spec, layer, w, block, rows, key_positions):
    def heads(role, x):
        return _linear(w, role, x).reshape(len(x), -1, spec.head_size)

    rope, query_positions = spec.rope_of(layer), key_positions[-len(block) :]
    q = _rotate(rope, _rms(spec, heads("q", block), w["q_norm"]), query_positions)
    k = _rotate(rope, _rms(spec, heads("k", rows), w["k_norm"]), key_positions)
    v = heads("v", rows) * spec.value_scale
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


def _rotate(rope, x, positions):
    half = rope.dims // 2
    angles = positions[:, None, None] * _frequencies(rope)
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


def _markov_chain(spec, w, hidden, block_logits, anchor):
    markov = spec.markov
    chain, logits, confidence = [anchor], block_logits.copy(), []
    state = np.zeros(markov.rank)
    for h, row in zip(hidden, logits, strict=True):
        memory = previous = w["markov.w1"][chain[-1]]
        both = np.concatenate([h, previous])
        if markov.kind == "gated":
            memory = _sigmoid(_linear(w, "markov.gate", both)) * previous
        elif markov.kind == "rnn":
            joint = _linear(w, "markov.joint", np.concatenate([state, previous, h]))
            keep, new, out = np.split(joint, 3)
            state = _sigmoid(keep) * state + (1 - _sigmoid(keep)) * np.tanh(new)
            memory = np.tanh(out)
        row += _over_vocabulary(spec, w, _linear(w, "markov.w2", memory), 0.0)
        chain.append(int(row.argmax()))
        if markov.confidence != "none":
            seen = h if markov.confidence == "hidden" else both
            confidence.append(_sigmoid(_linear(w, "confidence", seen)[0]))
    return Proposal(chain[1:], logits, block_logits, np.array(confidence) if confidence else None)
