"""The heads that DFlash2, DSpark and LiLiCorr add to a plain draft, known by keys or tensors."""

from dataclasses import replace
from typing import Literal

from ... import limits
from ...draft.spec import Convolution, DraftSpec, Lattice, Markov, Selector
from ..config import Config
from .base import Given, class_name

_PROJECTORS = {name: name for name in ("dflash", "dflash2", "dspark", "lilicorr")}
_MARKOV_KINDS: dict[str, Literal["vanilla", "gated", "rnn"]] = {
    "vanilla": "vanilla",
    "gated": "gated",
    "rnn": "rnn",
}


def with_heads(spec: DraftSpec, config: Config, given: Given) -> DraftSpec:
    """`spec` with its heads, and with the anchor's slot as they use it."""
    names = f"{config.choice('projector_type', _PROJECTORS, 'dflash')} {class_name(config)}".lower()
    conv = _read_convolution(config)
    if "lilicorr" in names or "lattice.hidden" in given.shapes:
        return replace(spec, convolution=conv, lattice=_read_lattice(config, spec))
    if config.flag("lilicorr_enabled", False):
        raise config.error("lilicorr_enabled is true, but the weights have no LiLiCorr head")
    selects = "selector.hidden" in given.shapes or config.integer("selector_rank", 0, low=0)
    if selects or "dflash2" in names:
        spec = replace(spec, selector=_read_selector(config, spec))
    else:
        spec = replace(spec, convolution=conv)
    markov = _read_markov(config, spec, given)
    # DSpark's trainers shift the block whatever `shift_label` says.
    shifted = bool(markov or "dspark" in names) and not config.flag("dspark_bonus_anchor", False)
    from_anchor = config.flag("sample_from_anchor", shifted)
    return replace(spec, markov=markov, sample_from_anchor=from_anchor)


def _read_convolution(config: Config) -> Convolution | None:
    if not config.integer("conv_kernel_size", 0, low=0):
        return None
    group_size = config.integer("conv_group_size")
    if config.integer("hidden_size") % group_size:
        raise config.error(f"conv_group_size {group_size} does not divide hidden_size")
    return Convolution(config.integer("conv_kernel_size"), group_size)


def _read_selector(config: Config, spec: DraftSpec) -> Selector:
    return Selector(
        kernel_size=config.integer("conv_kernel_size"),
        group_size=config.integer("conv_group_size"),
        rank=config.integer("selector_rank"),
        top_k=config.integer("selector_top_k", high=spec.vocab_size),
    )


def _read_markov(config: Config, spec: DraftSpec, given: Given) -> Markov | None:
    """Where the config is silent, the tensors decide."""
    shapes = given.shapes
    stored_rank = (shapes.get("markov.w1") or (0,))[-1]
    rank = config.integer(config.spelling("markov_rank", "dspark_markov_rank"), stored_rank, low=0)
    stored_kind = "gated" if "markov.gate" in shapes else "vanilla"
    kind = config.choice(
        config.spelling("markov_head_type", "dspark_markov_head_type"),
        _MARKOV_KINDS,
        "rnn" if "markov.joint" in shapes else stored_kind,
    )
    stored = shapes.get("confidence")
    trained = config.number("confidence_head_alpha", 0, zero=True) > 0
    switch = config.spelling("enable_confidence_head", "use_confidence_head")
    enabled = config.flag(switch, trained or stored is not None)
    wide = config.flag("confidence_head_with_markov", stored != (1, spec.hidden_size))
    markov = Markov(rank, kind, ("hidden+markov" if wide else "hidden") if enabled else "none")
    return markov if rank else None


def _read_lattice(config: Config, spec: DraftSpec) -> Lattice:
    for key, usual in (("lilicorr_enabled", True), ("sample_from_anchor", False)):
        if config.flag(key, usual) != usual:
            raise config.unsupported(f"LiLiCorr with {key} {str(not usual).lower()}")
    width = config.integer("lilicorr_hidden_size", 0, low=0, high=limits.WIDTH) or spec.hidden_size
    heads = config.integer("lilicorr_num_heads")
    if width % heads:
        raise config.error(f"lilicorr_num_heads {heads} does not divide the width {width}")
    most = min(spec.draft_vocab_size or spec.vocab_size, limits.CANDIDATES // (spec.block_size - 1))
    return Lattice(
        hidden_size=width,
        ffn_size=int(width * config.number("lilicorr_mlp_ratio")),
        layer_count=config.integer("lilicorr_num_layers", high=limits.LAYERS),
        head_count=heads,
        top_k=config.integer("lilicorr_candidate_topk", high=most),
        factor_size=config.integer("lilicorr_factor_dim"),
        vector_eps=config.number("lilicorr_vector_eps"),
        logit_scale=config.number("lilicorr_logit_scale"),
    )
