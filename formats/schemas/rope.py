"""RoPE settings as transformers 4 and 5 write them."""

import math

from ..config import Config
from ..spec import Rope, Yarn

_KINDS = ("default", "linear", "yarn")


def rope_section(config: Config, layer_type: str) -> Config:
    """The RoPE object that governs layers of `layer_type`."""
    section = config.section("rope_scaling", "rope_parameters")
    return section.section(layer_type) if layer_type in section else section


def rope_kind(section: Config) -> str:
    """The scaling scheme, under its old or new key."""
    return section.text("rope_type", section.text("type", "default"))


def read_rope(config: Config, section: Config, head_size: int, kind: str | None = None) -> Rope:
    """The rotation that `section` describes. The base has no default: a wrong one goes unseen."""
    either = section.over(config)
    dims = int(head_size * either.number("partial_rotary_factor", 1.0))
    if not 0 < dims <= head_size or dims % 2:
        raise config.error(f"RoPE would rotate {dims} of a head's {head_size} values")
    theta = either.number("rope_theta")
    if theta <= 1:
        raise config.error(f"rope_theta is {theta:g}, but must be above 1")
    kind = kind or rope_kind(section)
    if kind not in _KINDS:
        raise config.unsupported(f"RoPE scaling of type {kind[:80]!r}", _KINDS)
    if kind == "default":
        return Rope(dims, theta)
    if kind == "linear":
        return Rope(dims, theta, section.number("factor"))
    original = either.integer("original_max_position_embeddings")
    if "factor" in section:
        factor = section.number("factor")
    else:
        factor = config.integer("max_position_embeddings") / original
    yarn = Yarn(
        original_context=original,
        attention_factor=section.number("attention_factor", _attention_factor(section, factor)),
        beta_fast=section.number("beta_fast", Yarn.beta_fast),
        beta_slow=section.number("beta_slow", Yarn.beta_slow),
        truncate=section.flag("truncate", True),
    )
    return Rope(dims, theta, factor, yarn)


def _attention_factor(section: Config, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1.0))
    above, below = (section.number(key, 0, zero=True) for key in ("mscale", "mscale_all_dim"))
    return (1 + above * growth) / (1 + below * growth) if above and below else 1 + growth
