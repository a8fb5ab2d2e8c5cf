"""RoPE settings as transformers 4 and 5 write them."""

import math

import numpy as np
from numpy.typing import NDArray

from ...draft.spec import Rope, Yarn
from ..config import Config

PARTIAL = "partial_rotary_factor"
ROPE_KINDS = ("default", "linear", "yarn", "llama3", "proportional", "mrope")
# A divisor that leaves no rotation at any position.
_STILL = 1e30


def rope_section(config: Config, layer_type: str) -> Config:
    """The RoPE object that governs layers of `layer_type`."""
    section = config.section("rope_scaling", "rope_parameters")
    return section.section(layer_type) if layer_type in section else section


def rope_kind(section: Config) -> str:
    """The scaling scheme, under its old or new key."""
    return section.text(section.spelling("rope_type", "type"), "default")


def whole_heads(config: Config) -> Config:
    """For trainers whose code has no way to rotate part of a head."""
    # There the factor stills the slow frequencies of a rotation of the whole head.
    if rope_kind(rope_section(config, "full_attention")) == "proportional":
        return config
    return config.without(PARTIAL)


def read_rope(config: Config, section: Config, head_size: int) -> Rope:
    """The rotation that `section` describes. The base has no default: a wrong one goes unseen."""
    either, kind = section.over(config), rope_kind(section)
    share = 1.0 if kind == "proportional" else either.number(PARTIAL, 1.0)
    dims = either.integer("rope_dim", int(head_size * share), low=0)
    if not 0 < dims <= head_size or dims % 2:
        raise config.error(f"RoPE would rotate {dims} of a head's {head_size} values")
    if "rope_theta" not in either:
        raise config.error("rope_theta is missing", "Give the RoPE base with --rope-theta.")
    theta = either.number("rope_theta")
    if theta <= 1:
        raise config.error(f"rope_theta is {theta:g}, but must be above 1")
    if kind not in ROPE_KINDS:
        raise config.unsupported(f"RoPE scaling of type {kind[:80]!r}", ROPE_KINDS)
    if kind == "linear":
        return Rope(dims, theta, section.number("factor"))
    if kind != "yarn":  # Text rotates as usual under M-RoPE, and the others have factors.
        return Rope(dims, theta)
    original = _original_context(config, section)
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


def has_frequency_factors(section: Config) -> bool:
    """Whether its scaling takes a tensor in a GGUF."""
    return rope_kind(section) in ("llama3", "proportional")


def frequency_factors(
    config: Config, section: Config, rope: Rope, head_size: int
) -> NDArray[np.float32]:
    """What each frequency is divided by. There is an entry for every pair of a head."""
    either, pairs = section.over(config), np.arange(head_size // 2)
    factors = np.ones(len(pairs))
    if rope_kind(section) == "proportional":
        turning = int(either.number(PARTIAL, 1.0) * head_size // 2)
        factors = np.where(pairs < turning, section.number("factor", 1.0), _STILL)
    elif rope_kind(section) == "llama3":
        # Short waves stay as they are, and long ones are slowed by the whole factor.
        low, high = section.number("low_freq_factor"), section.number("high_freq_factor")
        if low > high:
            raise section.error("low_freq_factor is above high_freq_factor")
        context = _original_context(config, section)
        turns = context / math.tau * rope.theta ** (-2 * pairs / rope.dims)
        kept = np.interp(turns, (low, high), (0, 1))
        factors = 1 / (kept + (1 - kept) / section.number("factor"))
    return factors.astype(np.float32)


def _original_context(config: Config, section: Config) -> int:
    """As in transformers, a value at top level wins, and the whole context stands in for none."""
    either, key = config.over(section), "original_max_position_embeddings"
    return either.integer(key if key in either else "max_position_embeddings")


def _attention_factor(section: Config, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1.0))
    above, below = (section.number(key, 0, zero=True) for key in ("mscale", "mscale_all_dim"))
    return (1 + above * growth) / (1 + below * growth) if above and below else 1 + growth
