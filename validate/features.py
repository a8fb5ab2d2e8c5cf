"""The feature matrix: which engines refuse a feature, and which compute something else."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from ..formats.draft.dialects.lucebox import scales_like_gemma
from ..formats.draft.spec import DraftSpec, Yarn
from .findings import BUUN, IK, LLAMA_CPP, LUCEBOX


@dataclass(frozen=True)
class Feature:
    """A row of the feature matrix. Engines that it does not name compute the feature exactly."""

    name: str
    used_by: Callable[[DraftSpec], object]
    refused: tuple[str, ...] = ()
    # Engine to what it does instead.
    degraded: dict[str, str] = field(default_factory=dict)
    # Engine to the later revisions that no longer refuse it.
    lifted: dict[str, str] = field(default_factory=dict)


def _masks(spec: DraftSpec) -> set[tuple[bool, bool]]:
    """The (sliding, causal) kinds among the layers."""
    return {(layer.window is not None, layer.causal) for layer in spec.layers}


def _unusual_ramp(spec: DraftSpec) -> bool:
    yarn = spec.rope.yarn
    return yarn is not None and yarn != Yarn(yarn.original_context, yarn.attention_factor)


def _wide(spec: DraftSpec) -> bool:
    """llama.cpp hands out each block position's scores in a row of hidden states."""
    head = spec.selector or spec.lattice
    return head is not None and head.top_k * (head.top_k + 1) > spec.hidden_size


def _ignored(*engines: str) -> dict[str, str]:
    return dict.fromkeys(engines, "ignored")


_FORKS = (IK, BUUN, LUCEBOX)
_OTHERS = (LLAMA_CPP, *_FORKS)
_TARGETS_USED = "the target's is used"

FEATURES = (
    Feature("attention biases", lambda s: s.attention_bias, (LLAMA_CPP, BUUN), _ignored(LUCEBOX)),
    Feature("attention sinks", lambda s: s.sinks, (BUUN,), _ignored(LUCEBOX)),
    Feature(
        "causal layers beside bidirectional ones",
        lambda s: len({layer.causal for layer in s.layers}) > 1,
        degraded={LLAMA_CPP: "one flag governs all layers"},
    ),
    Feature(
        "causal sliding layers",
        lambda s: (True, True) in _masks(s),
        degraded={BUUN: "the window is one too wide", LUCEBOX: "the window is per block"},
    ),
    Feature(
        "bidirectional sliding layers",
        lambda s: (True, False) in _masks(s),
        degraded=dict.fromkeys(_FORKS, "run as causal"),
    ),
    Feature(
        "causal full layers",
        lambda s: (False, True) in _masks(s),
        degraded=dict.fromkeys(_FORKS, "run as bidirectional"),
    ),
    Feature(
        "windows of several sizes",
        lambda s: len({layer.window for layer in s.layers} - {None}) > 1,
        degraded=dict.fromkeys(_OTHERS, "the widest serves all"),
    ),
    Feature("partial rotary", lambda s: s.rope.dims < s.head_size, (), _ignored(LUCEBOX)),
    Feature("RoPE scaling", lambda s: s.rope.yarn or s.rope.factor != 1, (), _ignored(LUCEBOX)),
    Feature("YaRN's betas, or no truncation", _unusual_ramp, (), _ignored(*_OTHERS)),
    Feature(
        "another RoPE in sliding layers",
        lambda s: any(s.rope_of(layer) != s.rope for layer in s.layers),
        degraded=_ignored(*_OTHERS),
    ),
    Feature(
        "a factor for each RoPE frequency", lambda s: s.rope_factors, (IK, BUUN), _ignored(LUCEBOX)
    ),
    Feature(
        "such factors beside M-RoPE sections",
        lambda s: s.rope_factors and s.rope_sections,
        degraded=_ignored(LLAMA_CPP),
    ),
    Feature("layers without RoPE", lambda s: s.unrotated_layers, (), _ignored(*_FORKS)),
    Feature("a value scale", lambda s: s.value_scale != 1, (), _ignored(BUUN, LUCEBOX)),
    Feature("an attention scale", lambda s: s.attention_scale, (), _ignored(*_FORKS)),
    Feature("Gemma's embedding scale", scales_like_gemma, (), _ignored(IK, BUUN)),
    Feature(
        "another embedding scale",
        lambda s: s.embedding_scale != 1 and not scales_like_gemma(s),
        degraded=_ignored(*_FORKS),
    ),
    # Both maps are monotonic, so only a head that adds to the logits feels their absence.
    Feature(
        "a logit scale or softcap before a Markov head or a scorer",
        lambda s: (s.markov or s.lattice) and (s.logit_scale != 1 or s.softcap),
        degraded=_ignored(*_OTHERS),
    ),
    Feature("GELU", lambda s: s.activation != "silu", (), dict.fromkeys(_FORKS, "run as SiLU")),
    Feature(
        "an epsilon other than 1e-6",
        lambda s: not math.isclose(s.rms_eps, 1e-6, rel_tol=1e-3),
        degraded=_ignored(LUCEBOX),
    ),
    Feature("a reduced vocabulary", lambda s: s.draft_vocab_size, (IK, BUUN), _ignored(LUCEBOX)),
    Feature(
        "its own embedding or head",
        lambda s: s.own_embedding or s.own_head,
        degraded={BUUN: _TARGETS_USED, LUCEBOX: _TARGETS_USED},
    ),
    Feature(
        "its own embedding with the target's head",
        lambda s: s.own_embedding and not s.own_head,
        degraded={IK: "the embedding serves as the head"},
    ),
    Feature(
        "its own head with the target's embedding",
        lambda s: s.own_head and not s.own_embedding,
        (IK,),
    ),
    Feature(
        "DFlash2",
        lambda s: s.selector,
        (IK, BUUN),
        _ignored(LUCEBOX),
        {IK: "revisions since its pull request 2345 do, in the llama.cpp dialect"},
    ),
    Feature("LiLiCorr", lambda s: s.lattice, (IK, BUUN), _ignored(LUCEBOX)),
    Feature(
        "a selector or scorer with top_k * (top_k + 1) above the hidden size", _wide, (LLAMA_CPP,)
    ),
    Feature(
        "a scorer with more layers than the backbone",
        lambda s: s.lattice and s.lattice.layer_count > len(s.layers),
        (LLAMA_CPP,),
    ),
    Feature(
        "an embedding scale before a scorer",
        lambda s: s.lattice and s.embedding_scale != 1,
        degraded={LLAMA_CPP: "its candidates are embedded unscaled"},
    ),
    Feature(
        "convolutions without a selector or a scorer",
        lambda s: s.convolution and not s.lattice,
        (LLAMA_CPP, IK, BUUN),
        _ignored(LUCEBOX),
    ),
    Feature("DFlash2 and DSpark together", lambda s: s.selector and s.markov, (LLAMA_CPP,)),
    Feature("DSpark", lambda s: s.markov, (BUUN,), {LUCEBOX: "used only with Laguna targets"}),
    Feature(
        "a gated or recurrent Markov head",
        lambda s: s.markov and s.markov.kind != "vanilla",
        (LLAMA_CPP, IK, BUUN),
        _ignored(LUCEBOX),
    ),
    Feature(
        "a confidence head that reads the hidden state alone",
        lambda s: s.markov and s.markov.confidence == "hidden",
        (LLAMA_CPP, IK, BUUN),
    ),
    Feature(
        "a guess from the anchor's position, without DSpark",
        lambda s: s.sample_from_anchor and not s.markov,
        degraded=dict.fromkeys(_OTHERS, "every guess is read one position late"),
    ),
    Feature(
        "DSpark with no guess from the anchor's position",
        lambda s: s.markov and not s.sample_from_anchor,
        degraded={IK: "every guess is read one position early"},
    ),
    Feature("Laguna's norms and gates", lambda s: s.laguna, (LLAMA_CPP, BUUN)),
    Feature("other norms of captured layers", lambda s: s.capture_norms, (LLAMA_CPP, IK, BUUN)),
    Feature(
        "norms after each sublayer, or a factor on each layer",
        lambda s: s.post_norms or s.layer_scales,
        (IK, BUUN),
        _ignored(LUCEBOX),
    ),
    Feature("V taken from K", lambda s: s.value_from_key, _FORKS),
    Feature(
        "the embedding as a captured layer",
        lambda s: -1 in s.target_layer_ids,
        (IK,),
        dict.fromkeys((BUUN, LUCEBOX), "not captured"),
    ),
    Feature(
        "the last layer after the final norm",
        lambda s: s.after_final_norm,
        degraded=dict.fromkeys(_OTHERS, "captured before it"),
    ),
    Feature("more than 8 captured layers", lambda s: len(s.target_layer_ids) > 8, (IK, BUUN)),
    Feature(
        "a layer captured twice",
        lambda s: len(set(s.target_layer_ids)) < len(s.target_layer_ids),
        (IK,),
        dict.fromkeys((BUUN, LUCEBOX), "captured once"),
    ),
)
