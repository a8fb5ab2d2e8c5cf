"""The shape of a new draft, chosen from its target."""

import numpy as np

from ..formats.draft.spec import DraftSpec, Layer, Rope
from ..formats.errors import DFlashError
from ..formats.gguf.tokenizer_keys import reserved_runs
from ..formats.gguf.weights import Weight
from ..formats.target.file import TargetFile

_LAYERS = 2
_BLOCK = 4
_WINDOW = 32
_HEAD_SIZE = 64
_USUAL_WIDTH = 512
_ROPE_THETA = 1e4
# Beside the next to last layer, as shares of the target's depth.
_TAPS = (0.27, 0.73)
# Of a draft that sees the whole text, training shows so many rows before a block.
_LONGEST_CONTEXT = 512
_MASK_CANDIDATES = 64


def design_draft(target: TargetFile) -> DraftSpec:
    """A small draft, since it has to learn in hours and to run in a fraction of a pass."""
    if target.layer_count < 2:
        cause = "it has one layer, and no draft would be faster"
        raise DFlashError(target.path, cause, "Run it without a draft.")
    # Capturing the last layer would make the target compute logits for every row of a prompt.
    last = target.layer_count - 2
    taps = {min(round(share * target.layer_count), last) for share in _TAPS} | {last}
    # A draft has its target's hidden size, so only its heads and its FFN can be made narrow.
    width = min(max(target.hidden_size // 4, _USUAL_WIDTH), target.hidden_size)
    heads = 2 * -(-width // (2 * _HEAD_SIZE))
    return DraftSpec(
        hidden_size=target.hidden_size,
        ffn_size=heads * _HEAD_SIZE * 3 // 2,
        head_count=heads,
        # All that a masked position learns of the text comes through the values.
        kv_head_count=heads,
        head_size=_HEAD_SIZE,
        vocab_size=target.vocab_size,
        context_length=target.context_length,
        rms_eps=1e-6,
        block_size=_BLOCK,
        mask_token_id=_mask_token(target),
        target_layer_ids=tuple(sorted(taps)),
        # With a window, a long prompt looks like a short one. And a causal block can be cut short.
        layers=(Layer(_WINDOW, causal=True),) * _LAYERS,
        rope=Rope(_HEAD_SIZE, _ROPE_THETA),
        embedding_scale=target.embedding_scale,
    )


def context_rows(spec: DraftSpec) -> int:
    """How many rows before its anchor a block is trained with."""
    return min(max(layer.window or _LONGEST_CONTEXT for layer in spec.layers), _LONGEST_CONTEXT)


def _mask_token(target: TargetFile) -> int:
    """The target's own, or else a token that text does not use and whose embedding is ordinary."""
    if (own := target.vocabulary.mask_token_id) is not None and own < target.vocab_size:
        return own
    table = Weight.stored(target.embedding)

    def lengths(tokens: list[int]) -> list[float]:
        return [float(np.linalg.norm(table.array(token, token + 1))) for token in tokens]

    ordinary = list(range(0, target.vocab_size, -(-target.vocab_size // _MASK_CANDIDATES)))
    reserved = [token for run in reserved_runs(target.header) for token in run]
    candidates = [t for t in reserved if t < target.vocab_size][-_MASK_CANDIDATES:] or ordinary[-1:]
    distances = np.abs(np.array(lengths(candidates)) - np.median(lengths(ordinary)))
    return candidates[int(distances.argmin())]
