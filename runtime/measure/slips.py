"""The ways in which a draft is known to get converted wrongly, each with the flags that undo it."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ...formats.checkpoint.overrides import CAUSAL_LAYERS, Overrides
from ...formats.draft.spec import DraftSpec
from ...formats.gguf.tokenizer_keys import reserved_runs
from ...formats.target.file import TargetFile

_ROPE_BASES = (1e4, 1e5, 5e5, 1e6, 5e6, 1e7)
_LAYOUTS = {
    "interleaved": "RoPE on interleaved pairs",
    "llama-permuted": "RoPE with Llama's Q/K permutation undone",
    "split-twice": "RoPE with the halves of Q and K interleaved",
}
_CAUSALITY = {
    "all": "every layer causal",
    "sliding": "only sliding layers causal",
    "none": "no layer causal",
}
_MASK_TEXT = re.compile(r"[<\[].*mask.*[>\]]", re.IGNORECASE)
# The ids of published drafts, which converters have fallen back on.
_USUAL_MASKS = (151669, 248070, 200000, 201818, 4, 12, 0)
_MOST_MASKS = 24


@dataclass(frozen=True)
class Variant:
    """One setting changed. Those of a `family` exclude each other."""

    family: str
    setting: str
    overrides: Overrides
    scrambled: bool = False

    @property
    def least_gain(self) -> float:
        """The nats a token by which it has to win. Some slips cost a weak draft very little."""
        return 0.003 if self.family in ("causality", "mask") else 0.03


def slips(spec: DraftSpec, target: TargetFile) -> Iterator[Variant]:
    """Every variant that may be what the draft was trained as."""
    yield from _layer_slips(spec, target.layer_count)
    yield from _rope_slips(spec)
    yield from _block_slips(spec)
    for scale in (1.0, math.sqrt(spec.hidden_size)):
        if not math.isclose(scale, spec.embedding_scale, rel_tol=0.01):
            yield Variant("scale", f"embedding scale {scale:.4g}", Overrides(embedding_scale=scale))
    for token in _mask_candidates(spec, target):
        yield Variant("mask", f"mask token {token}", Overrides(mask_token_id=token))


def _layer_slips(spec: DraftSpec, depth: int) -> Iterator[Variant]:
    ids = spec.target_layer_ids
    lists = {
        tuple(i + 1 for i in ids): "each one higher",
        tuple(i - 1 for i in ids): "each one lower",
        ids[1:] + ids[:1]: "rotated",
        ids[-1:] + ids[:-1]: "rotated",
        ids[::-1]: "reversed",
    }
    for layers, change in lists.items():
        if layers != ids and all(-1 <= layer < depth for layer in layers):
            setting = f"captured layers {','.join(map(str, layers))} ({change})"
            yield Variant("layers", setting, Overrides(target_layers=layers))
    if depth - 1 in ids:
        normed = not spec.after_final_norm
        setting = f"the last layer {'after' if normed else 'before'} the final norm"
        yield Variant("final norm", setting, Overrides(after_final_norm=normed))


def _rope_slips(spec: DraftSpec) -> Iterator[Variant]:
    for base in _ROPE_BASES:
        if not math.isclose(base, spec.rope.theta):
            yield Variant("base", f"RoPE base {base:,.0f}", Overrides(rope_theta=base))
    for dims in (spec.head_size, spec.head_size // 2, spec.head_size // 4):
        if dims and dims % 2 == 0 and dims != spec.rope.dims:
            setting = f"RoPE on {dims} of {spec.head_size} values"
            yield Variant("rotary width", setting, Overrides(rope_dims=dims))
    for layout, setting in _LAYOUTS.items():
        yield Variant("layout", setting, Overrides(rope_layout=layout))


def _block_slips(spec: DraftSpec) -> Iterator[Variant]:
    if not spec.lattice:
        guesses = not spec.sample_from_anchor
        setting = f"{'a' if guesses else 'no'} guess from the anchor's position"
        yield Variant("anchor", setting, Overrides(sample_from_anchor=guesses))
    tried = {spec.layers}
    for causal in sorted(CAUSAL_LAYERS):
        overrides = Overrides(causal=causal)
        if (layers := overrides.apply(spec).layers) not in tried:
            tried.add(layers)
            yield Variant("causality", _CAUSALITY[causal], overrides)


def _mask_candidates(spec: DraftSpec, target: TargetFile) -> list[int]:
    """The likeliest first. Trainers take a token that no text holds, often the first one free."""
    vocabulary = target.vocabulary
    runs = reserved_runs(target.header)
    reserved = [token for run in runs for token in run if token < target.vocab_size]
    likeliest_first = [
        vocabulary.mask_token_id,
        *(token for token in reserved if _MASK_TEXT.fullmatch(vocabulary.tokens[token])),
        *_USUAL_MASKS,
        *(end for run in runs for end in (run[0], run[-1])),
        *reserved,
    ]
    allowed = {*reserved, vocabulary.mask_token_id} - {spec.mask_token_id}
    found = [
        token
        for token in dict.fromkeys(likeliest_first)
        if token is not None and token in allowed and token < target.vocab_size
    ]
    return found[:_MOST_MASKS]
