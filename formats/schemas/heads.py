"""The heads that DFlash2 and DSpark add to a plain draft."""

from dataclasses import replace
from typing import Literal

from ..config import Config
from ..spec import DraftSpec, Markov, Selector
from .backbone import Given

_MARKOV_KINDS: dict[str, Literal["vanilla", "gated", "rnn"]] = {
    "vanilla": "vanilla",
    "gated": "gated",
    "rnn": "rnn",
}


def with_selector(spec: DraftSpec, config: Config) -> DraftSpec:
    """`spec` as a DFlash2 draft."""
    selector = Selector(
        kernel_size=config.integer("conv_kernel_size"),
        group_size=config.integer("conv_group_size"),
        rank=config.integer("selector_rank"),
        top_k=config.integer("selector_top_k", high=spec.vocab_size),
    )
    if spec.hidden_size % selector.group_size:
        raise config.error(f"conv_group_size {selector.group_size} does not divide hidden_size")
    return replace(spec, selector=selector)


def with_markov(spec: DraftSpec, config: Config, given: Given, *, default_rank: int) -> DraftSpec:
    """`spec` as a DSpark draft. Where the config is silent on confidence, the tensors decide."""
    from_anchor = config.flag("sample_from_anchor", not config.flag("dspark_bonus_anchor", False))
    rank = config.integer("dspark_markov_rank", default_rank, low=0)
    rank = config.integer("markov_rank", rank, low=0)
    kind = config.choice("markov_head_type", _MARKOV_KINDS, "vanilla")
    stored = given.shapes.get("confidence")
    trained = config.number("confidence_head_alpha", 0, zero=True) > 0
    enabled = config.flag("enable_confidence_head", trained or stored is not None)
    wide = config.flag("confidence_head_with_markov", stored != (1, spec.hidden_size))
    markov = Markov(rank, kind, ("hidden+markov" if wide else "hidden") if enabled else "none")
    return replace(spec, sample_from_anchor=from_anchor, markov=markov if rank else None)
