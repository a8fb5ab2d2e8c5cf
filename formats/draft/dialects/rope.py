"""The RoPE keys, which are the same in every dialect."""

import math
from dataclasses import replace

from ... import limits
from ...gguf.faults import Defect
from ...gguf.keys import BOOL, F32, I32, OWN, STRING, U32, KeyReader, KeyWriter
from ..spec import DraftSpec, Rope, Yarn
from .per_layer import uniform

BASE = ".rope.freq_base"
SECTIONS = ".rope.dimension_sections"
DIMS = ".rope.dimension_count"
SCALING = ".rope.scaling."
_PATTERN = ".attention.rope_pattern"
_SLIDING_SCALING = OWN + "sliding_rope_scaling."
_DEFAULT_BASE = 10000.0


def usual_attention_factor(factor: float) -> float:
    """What YaRN puts on sine and cosine unless it is told otherwise."""
    return 0.1 * math.log(factor) + 1 if factor > 1 else 1.0


def write_rope(keys: KeyWriter, spec: DraftSpec) -> None:
    """Set the keys of `spec`'s rotations."""
    keys.put(DIMS, U32, spec.rope.dims)
    keys.put(BASE, F32, spec.rope.theta)
    if spec.rope.yarn or spec.rope.factor != 1:
        _write_scaling(keys, SCALING, spec.rope)
    if sliding := spec.sliding_rope:
        keys.put(DIMS + "_swa", U32, sliding.dims)
        keys.put(BASE + "_swa", F32, sliding.theta)
        if (sliding.factor, sliding.yarn) != (spec.rope.factor, spec.rope.yarn):
            _write_scaling(keys, _SLIDING_SCALING, sliding)
    keys.put(SECTIONS, I32, spec.rope_sections or None)
    if spec.unrotated_layers:
        keys.put(_PATTERN, BOOL, [i not in spec.unrotated_layers for i in range(len(spec.layers))])


def _write_scaling(keys: KeyWriter, prefix: str, rope: Rope) -> None:
    keys.put(prefix + "type", STRING, "yarn" if rope.yarn else "linear")
    keys.put(prefix + "factor", F32, rope.factor)
    if yarn := rope.yarn:
        keys.put(prefix + "original_context_length", U32, yarn.original_context)
        keys.put(prefix + "yarn_beta_fast", F32, yarn.beta_fast)
        keys.put(prefix + "yarn_beta_slow", F32, yarn.beta_slow)
        keys.put(prefix + "yarn_truncate", BOOL, yarn.truncate)
        usual = usual_attention_factor(rope.factor)
        if yarn.attention_factor != usual:
            keys.put(prefix + "yarn_attn_factor", F32, yarn.attention_factor)
            # Loaders skip that key, and multiply the usual factor by this one.
            keys.put(prefix + "attn_factor", F32, yarn.attention_factor / usual)


def read_rope(
    keys: KeyReader, layer_count: int, head_size: int, context_length: int
) -> tuple[Rope, Rope | None]:
    """The rotation of full layers, and that of sliding layers where it differs."""
    keys.assume(BASE, f"{_DEFAULT_BASE:g}", "rope_theta")
    for key, what in ((DIMS, "dimension"), (BASE, "base"), (SCALING + "factor", "scale")):
        # No loader takes these per layer, so reading them below adds a fault of type as well.
        if keys.is_array(key):
            uniform(keys, key, layer_count, f"RoPE {what}", Defect.UNEVEN_ROPE, F32, U32, I32)
    plain = Rope(_read_dims(keys, DIMS, head_size) or head_size, keys.real(BASE) or _DEFAULT_BASE)
    rope = _read_scaling(keys, SCALING, plain, context_length)
    sliding = replace(
        rope,
        dims=_read_dims(keys, DIMS + "_swa", head_size) or rope.dims,
        theta=keys.real(BASE + "_swa") or rope.theta,
    )
    if _SLIDING_SCALING + "type" in keys:
        sliding = _read_scaling(keys, _SLIDING_SCALING, sliding, context_length)
    if rope.dims % 2:
        keys.fault(Defect.KEY_VALUE, f"RoPE turns pairs, and cannot turn {rope.dims} dimensions")
    return rope, sliding if sliding != rope else None


def _read_dims(keys: KeyReader, key: str, head_size: int) -> int | None:
    dims = keys.count(key, head_size or limits.WIDTH, least=2)
    if dims and dims % 2:
        keys.fault(Defect.KEY_VALUE, f"{keys.full(key)} is {dims}, and must be even")
        return None
    return dims


def _read_scaling(keys: KeyReader, prefix: str, rope: Rope, context_length: int) -> Rope:
    kind = keys.text(prefix + "type") or "linear"
    factor = keys.real(prefix + "factor", zero_is_unset=True) or 1.0
    if kind != "yarn":
        if kind not in ("linear", "none"):
            keys.fault(Defect.UNSUPPORTED, f"RoPE scaling of type {kind!r}")
        return replace(rope, factor=factor if kind == "linear" else 1.0, yarn=None)
    if rope.theta <= 1:
        keys.fault(Defect.KEY_VALUE, f"YaRN needs a RoPE base above 1, not {rope.theta:g}")
    extra = keys.real(prefix + "attn_factor") or 1.0
    yarn = Yarn(
        keys.count(prefix + "original_context_length", limits.POSITIONS) or context_length,
        keys.real(prefix + "yarn_attn_factor") or usual_attention_factor(factor) * extra,
        keys.real(prefix + "yarn_beta_fast") or Yarn.beta_fast,
        keys.real(prefix + "yarn_beta_slow") or Yarn.beta_slow,
        keys.flag(prefix + "yarn_truncate") is not False,
    )
    return replace(rope, factor=factor, yarn=yarn)


def hides_attention_factor(keys: KeyReader) -> bool:
    """Whether YaRN's attention factor stands only in the key that loaders skip."""
    return SCALING + "yarn_attn_factor" in keys and SCALING + "attn_factor" not in keys


def read_sections(keys: KeyReader) -> tuple[int, ...]:
    """The M-RoPE sections; empty where all are zero."""
    sections = keys.items(SECTIONS, 3, 4, I32, U32) or ()
    return sections if any(sections) else ()


def read_unrotated(keys: KeyReader, layer_count: int) -> tuple[int, ...]:
    """The layers without RoPE."""
    pattern = keys.items(_PATTERN, layer_count, layer_count, BOOL, U32, I32) or ()
    return tuple(index for index, rotates in enumerate(pattern) if not rotates)
