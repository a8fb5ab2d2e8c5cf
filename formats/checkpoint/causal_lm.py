"""A dense Llama or Qwen3 checkpoint, as the keys and tensors of a target GGUF."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .. import limits
from ..draft.dialects import base
from ..draft.dialects.names import SHARED
from ..draft.dialects.rope import write_rope
from ..draft.inventory import tensor_shapes
from ..draft.spec import DraftSpec, Layer
from ..errors import DFlashError, RoleError
from ..gguf.header import Header
from ..gguf.keys import EPSILON, F32, NAME, STRING, KeyWriter
from ..gguf.tokenizer_keys import TOKENS
from ..gguf.weights import Weight
from ..layout import Location
from ..target.fingerprint import layout_hash
from .config import Config
from .draft import by_role, check_inventory
from .other_checkpoints import ELSEWHERE
from .schemas import is_draft_config
from .schemas.backbone import FULL, MAX_VOCABULARY, SLIDING, layer_count
from .schemas.base import class_name
from .schemas.rope import (
    ROPE_KINDS,
    frequency_factors,
    has_frequency_factors,
    read_rope,
    rope_kind,
    rope_section,
)
from .schemas.unsupported import refuse_quantised
from .tokenizer import read_tokenizer

_ARCHITECTURES = ("llama", "qwen3")
_USUAL_THETA = 1e4
# libllama tokenizes in another way if it finds one of these in a model's name.
_SPECIAL_NAMES = re.compile(r"(phi)-?(3)|(modern)-(bert)", re.IGNORECASE)


@dataclass(frozen=True)
class CausalLM:
    """A target's checkpoint. `stack` describes it as a draft without the feature path."""

    location: Location
    config: Config
    architecture: str
    stack: DraftSpec

    @cached_property
    def header(self) -> Header:
        """The keys of its GGUF, all but those of the file type."""
        stack, keys = self.stack, KeyWriter(self.architecture)
        keys.put("general.type", STRING, "model")
        keys.put(NAME, STRING, _SPECIAL_NAMES.sub(r"\1\3 \2\4", self.location.model_name))
        base.write_sizes(keys, stack)
        keys.put(EPSILON, F32, stack.rms_eps)
        write_rope(keys, stack)
        tokenizer = read_tokenizer(self.location.folder, self.config, stack.vocab_size)
        return Header(self.location.folder, 0, keys.entries | tokenizer, {}, {}, 1, 0)

    def fingerprint(self) -> str:
        """That of its GGUF, without the part read from the weights."""
        sizes = (self.stack.hidden_size, len(self.stack.layers))
        return f"{layout_hash(self.architecture, *sizes, self.header.metadata[TOKENS])}:"

    def weights(self, stored: dict[str, Weight]) -> dict[str, Weight]:
        """`stored` by role, in file order, as libllama computes with them. No `head` if tied."""
        weights, tied = by_role(stored), not self.stack.own_head
        if tied and "head" in weights and "embedding" not in weights:
            weights["embedding"] = weights.pop("head")
        shapes = tensor_shapes(replace(self.stack, own_head=not tied or "head" in weights))
        absent = ("fc", "feature_norm", *(("q_norm", "k_norm") * (self.architecture == "llama")))
        shapes = {role: s for role, s in shapes.items() if role.rpartition(".")[2] not in absent}
        check_inventory(self.location, weights, shapes)
        # A fine-tune may have trained the two apart. transformers then does not tie them either.
        if tied and "head" in weights and _same_values(weights["head"], weights["embedding"]):
            del shapes["head"]
        if self.architecture == "llama":
            # libllama rotates neighbours for this architecture, and transformers halves.
            order = np.arange(self.stack.head_size).reshape(2, -1).T.ravel()
            for role in shapes:
                if role.endswith((".q", ".k", ".q_bias", ".k_bias")):
                    weights[role] = weights[role].by_head(order)
        ordered = {role: weights[role] for role in shapes}
        section = _rope_section(self.config)
        if has_frequency_factors(section):
            factors = frequency_factors(self.config, section, self.stack.rope, self.stack.head_size)
            ordered["rope_factors"] = Weight.held(section.path, "rope_factors", factors)
        return ordered

    def tensor_name(self, role: str) -> str:
        """The name of `role` in the GGUF."""
        return base.rename(role, SHARED) or role


def target_architecture(config: Config) -> str:
    """That of its GGUF. transformers goes by `model_type`, and vLLM by the class: both must fit."""
    name, kind = class_name(config), config.text("model_type", "")
    for architecture in _ARCHITECTURES:
        is_class = name.lower() == f"{architecture}forcausallm"
        if (is_class and not kind) or (kind == architecture and (is_class or not name)):
            return architecture
    stated = ", ".join(filter(None, (name[:80], kind[:80]))) or "unnamed"
    cause = f"only Llama and Qwen3 targets convert here, and this model's architecture is {stated}"
    raise config.error(cause, ELSEWHERE)


def open_causal_lm(location: Location, config: Config) -> CausalLM:
    """Read the config. The defaults are those of transformers."""
    if is_draft_config(config):
        fix = "Give the model that it was trained for as the target."
        raise RoleError(config.path, "this is a draft, not a target", fix)
    architecture = target_architecture(config)
    refuse_quantised(config)
    llama = architecture == "llama"
    hidden = config.integer("hidden_size", high=limits.WIDTH)
    heads = config.integer("num_attention_heads", high=limits.HEADS)
    head_size = config.integer("head_dim", hidden // heads if llama else 128, high=limits.HEADS)
    kv_heads = config.integer("num_key_value_heads", heads, high=heads)
    context = config.integer("max_position_embeddings", 2048 if llama else 32768)
    config = config.with_defaults(max_position_embeddings=context, rope_theta=_USUAL_THETA)
    section = _rope_section(config)
    if (kind := rope_kind(section)) not in ROPE_KINDS:
        raise _beyond_libllama(config, f"RoPE scaling of type {kind[:80]!r}")
    rope = read_rope(config, section, head_size)
    bias = config.flag("attention_bias", False)
    features = {
        "an activation other than SiLU": config.text("hidden_act", "silu") not in ("silu", "swish"),
        "sliding attention": _limits_attention(config, llama, context),
        "bidirectional attention (is_causal)": not config.flag("is_causal", True),
        "settings for single layers (per_layer_config)": config.raw("per_layer_config"),
        "MLP biases": llama and config.flag("mlp_bias", False),
        "attention biases": bias and not llama,
        "uneven sharing of KV heads": heads % kv_heads,
        "a factor for each RoPE frequency": has_frequency_factors(section) and not llama,
        "partial RoPE": rope.dims != head_size,
        "YaRN with a ramp of its own": rope.yarn
        and (rope.yarn.beta_fast, rope.yarn.beta_slow, rope.yarn.truncate) != (32, 1, True),
    }
    for feature in (name for name, used in features.items() if used):
        raise _beyond_libllama(config, feature)
    stack = DraftSpec(
        hidden_size=hidden,
        ffn_size=config.integer("intermediate_size", high=limits.WIDTH),
        head_count=heads,
        kv_head_count=kv_heads,
        head_size=head_size,
        vocab_size=config.integer("vocab_size", high=MAX_VOCABULARY),
        context_length=context,
        rms_eps=config.number("rms_norm_eps", 1e-6),
        block_size=1,
        mask_token_id=0,
        target_layer_ids=(),
        layers=(Layer(causal=True),) * layer_count(config),
        rope=rope,
        attention_bias=bias,
        own_embedding=True,
        own_head=not config.flag("tie_word_embeddings", False),
    )
    return CausalLM(location, config, architecture, stack)


def _beyond_libllama(config: Config, feature: str) -> DFlashError:
    cause = f"a {target_architecture(config)} target with {feature} is not converted here"
    return config.error(cause, ELSEWHERE)


def _rope_section(config: Config) -> Config:
    """transformers takes `rope_scaling` in place of `rope_parameters`, and merges nothing."""
    if not config.raw("rope_scaling"):
        return rope_section(config, FULL)
    section, hidden = config.section("rope_scaling"), config.section("rope_parameters")
    theta = section.over(config).number("rope_theta")
    if (other := hidden.number("rope_theta", theta)) != theta:
        cause = f"rope_parameters has the base {other:g}, but rope_scaling replaces it by {theta:g}"
        raise config.error(cause, "Move the keys of rope_scaling into rope_parameters.")
    return section


def _limits_attention(config: Config, llama: bool, context: int) -> bool:
    """Whether some layer may not see all of the context."""
    if llama:
        # Its layers have no mask for this, but the cache that transformers generates with does.
        key = config.spelling("sliding_window", "attention_chunk_size")
        windowed = key in config and config.flag("use_sliding_window", True)
        limited = windowed and 0 < config.integer(key, low=-1) < context
    else:
        windowed = config.flag("use_sliding_window", False) and not config.is_null("sliding_window")
        limited = windowed and config.integer("sliding_window", 4096) < context
    if kinds := config.texts("layer_types"):
        return bool(set(kinds) - ({FULL, SLIDING} if windowed and not limited else {FULL}))
    return limited and (
        llama or config.integer("max_window_layers", 28, low=0) < layer_count(config)
    )


def _same_values(one: Weight, other: Weight) -> bool:
    return all(np.array_equal(one.array(*rows), other.array(*rows)) for rows in one.pieces())
