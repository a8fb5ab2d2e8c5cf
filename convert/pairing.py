"""Fitting a draft to its target: vocabulary, positions, embedding and head."""

from dataclasses import replace

from ..formats.draft.inventory import tensor_shapes
from ..formats.draft.spec import DraftSpec
from ..formats.errors import DFlashError, warn
from ..formats.gguf.tokenizer_keys import TOKENS
from ..formats.gguf.weights import Weight
from ..validate.same_weights import is_copy
from .source import SourceDraft
from .target import PairedTarget

TABLES = ("embedding", "head")
# Configs and tokenizers pad a vocabulary to different round numbers.
_PADDING = 1024


def fit(draft: SourceDraft, target: PairedTarget) -> SourceDraft:
    """`draft` with what its config leaves to the target. A pair that cannot work is refused."""
    spec, right_target = draft.spec, (draft.provenance.target_name or "")[:80]

    def mismatch(cause: str) -> DFlashError:
        fix = f"Give the target that this draft was made for{right_target and f', {right_target}'}."
        return DFlashError(target.path, f"it does not match the draft: {cause}", fix)

    if spec.hidden_size != target.hidden_size:
        raise mismatch(f"its hidden size is {target.hidden_size}, the draft's {spec.hidden_size}")
    if max(spec.target_layer_ids) >= target.layer_count:
        last = max(spec.target_layer_ids)
        raise mismatch(f"it has {target.layer_count} layers, and the draft reads layer {last}")
    fitted = replace(spec, vocab_size=target.vocab_size)
    if spec.vocab_size not in (0, target.vocab_size):
        sizes = f"it has {target.vocab_size} tokens, the draft {spec.vocab_size}"
        padding = abs(spec.vocab_size - target.vocab_size) <= min(_PADDING, spec.vocab_size // 64)
        if not padding or spec.draft_vocab_size or not _same_shapes(draft, fitted):
            raise mismatch(sizes)
        warn(f"{target.path}: {sizes}; the difference is taken for padding")
    if target.layer_count - 1 not in spec.target_layer_ids:
        fitted = replace(fitted, after_final_norm=False)
    if target.gguf and target.gguf.rope_sections:
        fitted = replace(fitted, rope_sections=(spec.rope.dims // 2, 0, 0, 0))
    if difference := _other_target(draft, target):
        name = right_target or "a target"
        warn(f"{target.path}: the draft was converted for {name}, with other {difference}")
    provenance = replace(
        draft.provenance, target_name=target.name, target_fingerprint=target.fingerprint
    )
    return replace(draft, spec=fitted, provenance=provenance)


def with_mask_embedding(draft: SourceDraft, target: PairedTarget | None) -> SourceDraft:
    """The draft's own mask vector, as a row of an embedding table of its own."""
    if draft.mask_embedding is None:
        return draft
    table = draft.weights.get("embedding") or _tables(draft, target)["embedding"]
    table = table.with_row(draft.spec.mask_token_id, draft.mask_embedding.array())
    return _with_weights(draft, {**draft.weights, "embedding": table})


def self_contained(draft: SourceDraft, target: PairedTarget | None) -> SourceDraft:
    """`draft` with copies of the tables that it would borrow."""
    if all(role in draft.weights for role in TABLES):
        return draft
    return _with_weights(draft, {**_tables(draft, target), **draft.weights})


def shared(draft: SourceDraft, target: PairedTarget | None) -> SourceDraft:
    """`draft` without its own tables, which must then be copies of the target's."""
    for role in TABLES:
        own = draft.weights.get(role)
        if own and (draft.spec.draft_vocab_size or not is_copy(own, _tables(draft, target)[role])):
            cause = f"the draft's {role} is its own, not a copy of the target's"
            raise DFlashError(draft.path, cause, "Leave out --io shared.")
    return _with_weights(draft, {r: w for r, w in draft.weights.items() if r not in TABLES})


def _other_target(draft: SourceDraft, target: PairedTarget) -> str | None:
    """The new file takes the target's tokenizer and fingerprint, so only now can this be seen."""
    if target.gguf and (recorded := draft.provenance.target_fingerprint):
        return target.gguf.differs_from(recorded, weights=True)
    tokens = draft.header.entries.get(TOKENS) if draft.header else None
    return "tokens" if tokens and tokens != target.tokenizer.entries[TOKENS] else None


def _same_shapes(draft: SourceDraft, fitted: DraftSpec) -> bool:
    shapes = tensor_shapes(fitted)
    return all(weight.shape == shapes[role] for role, weight in draft.weights.items())


def _tables(draft: SourceDraft, target: PairedTarget | None) -> dict[str, Weight]:
    if target is None:
        cause = "this conversion needs the target's embedding and head"
        raise DFlashError(draft.path, cause, "Give the target with --target.")
    if target.gguf and target.gguf.rotations:
        cause = "its embedding or head is stored in a Hadamard-rotated basis, and cannot be copied"
        raise DFlashError(target.path, cause, "Convert against an ordinary GGUF of this model.")
    return target.tables()


def _with_weights(draft: SourceDraft, weights: dict[str, Weight]) -> SourceDraft:
    spec = replace(draft.spec, own_embedding="embedding" in weights, own_head="head" in weights)
    return replace(draft, spec=spec, weights=weights)
