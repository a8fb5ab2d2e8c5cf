"""A dense Llama or Qwen3 checkpoint, as the keys and tensors of a target GGUF."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from . import limits
from .checkpoint import by_role, check_inventory
from .config import Config
from .dialects import base
from .dialects.names import SHARED
from .dialects.rope import write_rope
from .fingerprint import layout_hash
from .header import Header
from .hub import Location
from .inventory import tensor_shapes
from .keys import F32, NAME, STRING, KeyWriter
from .schemas import refuse_quantised
from .schemas.backbone import FULL, MAX_VOCABULARY, layer_count
from .schemas.rope import read_rope, rope_kind, rope_section
from .schemas.zlab import read_layers
from .spec import DraftSpec, Layer, Rope
from .tokenizer import ELSEWHERE, read_tokenizer
from .tokenizer_keys import TOKENS
from .weights import Weight

_ARCHITECTURES = {"LlamaForCausalLM": "llama", "Qwen3ForCausalLM": "qwen3"}
_ROPE_FACTORS = "rope_freqs.weight"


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
        keys.put(NAME, STRING, self.location.model_name)
        base.write_sizes(keys, stack)
        keys.put(base.EPSILON, F32, stack.rms_eps)
        write_rope(keys, stack)
        tokenizer = read_tokenizer(self.location.folder, self.config, stack.vocab_size)
        return Header(self.location.folder, 0, keys.entries | tokenizer, {}, {}, 1, 0)

    def fingerprint(self) -> str:
        """That of its GGUF, without the part read from the weights."""
        sizes = (self.stack.hidden_size, len(self.stack.layers))
        return f"{layout_hash(self.architecture, *sizes, self.header.metadata[TOKENS])}:"

    def weights(self, stored: dict[str, Weight]) -> dict[str, Weight]:
        """`stored` by role, in file order, as libllama computes with them. No `head` if tied."""
        weights, shapes = by_role(stored), tensor_shapes(self.stack)
        if not self.stack.own_head:
            weights.pop("head", None)
        absent = ("fc", "feature_norm", *(("q_norm", "k_norm") * (self.architecture == "llama")))
        shapes = {role: s for role, s in shapes.items() if role.rpartition(".")[2] not in absent}
        check_inventory(self.location, weights, shapes)
        if self.architecture == "llama":
            # libllama rotates neighbours for this architecture, and transformers halves.
            order = np.arange(self.stack.head_size).reshape(2, -1).T.ravel()
            for role in shapes:
                if role.endswith((".q", ".k", ".q_bias", ".k_bias")):
                    weights[role] = weights[role].by_head(order)
        ordered = {role: weights[role] for role in shapes}
        section = rope_section(self.config, FULL)
        if rope_kind(section) == "llama3":
            ordered[_ROPE_FACTORS] = _llama3_factors(section, self.stack.rope)
        return ordered

    def tensor_name(self, role: str) -> str:
        """The name of `role` in the GGUF."""
        return base.rename(role, SHARED) or role


def is_causal_lm(config: Config) -> bool:
    """Whether `config` is that of a target which converts here."""
    names = config.texts("architectures")
    return bool(names) and names[0] in _ARCHITECTURES and "dflash_config" not in config


def open_causal_lm(location: Location, config: Config) -> CausalLM:
    """Read the config. The defaults are those of transformers."""
    if not is_causal_lm(config):
        name = next(iter(config.texts("architectures")), "an unnamed architecture")[:80]
        if "dflash" in name.lower() or "dspark" in name.lower():
            raise config.error("this is a draft, not a target", "Swap the draft and the target.")
        raise config.error(f"only Llama and Qwen3 targets convert here, not {name}", ELSEWHERE)
    refuse_quantised(config)
    architecture = _ARCHITECTURES[config.texts("architectures")[0]]
    llama = architecture == "llama"
    hidden = config.integer("hidden_size", high=limits.WIDTH)
    heads = config.integer("num_attention_heads", high=limits.HEADS)
    head_size = config.integer("head_dim", hidden // heads if llama else 128, high=limits.HEADS)
    kv_heads = config.integer("num_key_value_heads", heads, high=heads)
    section = rope_section(config, FULL)
    kind = "default" if llama and rope_kind(section) == "llama3" else None
    rope = read_rope(
        config.over(Config(config.path, {"rope_theta": 1e4})), section, head_size, kind
    )
    bias = config.flag("attention_bias", False)
    beyond_libllama = {
        "an activation other than SiLU": config.text("hidden_act", "silu") != "silu",
        "sliding attention": any(layer.window for layer in read_layers(config)),
        "MLP biases": config.flag("mlp_bias", False),
        "attention biases": bias and not llama,
        "uneven sharing of KV heads": heads % kv_heads,
        "partial RoPE": rope.dims != head_size,
        "YaRN with a ramp of its own": rope.yarn
        and (rope.yarn.beta_fast, rope.yarn.beta_slow, rope.yarn.truncate) != (32, 1, True),
    }
    for feature in (name for name, used in beyond_libllama.items() if used):
        raise config.error(
            f"a {architecture} target with {feature} is not converted here", ELSEWHERE
        )
    stack = DraftSpec(
        hidden_size=hidden,
        ffn_size=config.integer("intermediate_size", high=limits.WIDTH),
        head_count=heads,
        kv_head_count=kv_heads,
        head_size=head_size,
        vocab_size=config.integer("vocab_size", high=MAX_VOCABULARY),
        context_length=config.integer("max_position_embeddings", 2048 if llama else 32768),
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


def _llama3_factors(section: Config, rope: Rope) -> Weight:
    """What Llama 3 divides each frequency by: 1 for short waves, `factor` for long ones."""
    low, high = section.number("low_freq_factor"), section.number("high_freq_factor")
    if low > high:
        raise section.error("low_freq_factor is above high_freq_factor")
    context = section.integer("original_max_position_embeddings")
    turns = context / (2 * math.pi) * rope.theta ** (-np.arange(0, rope.dims, 2) / rope.dims)
    kept = np.interp(turns, (low, high), (0, 1))
    factors = 1 / (kept + (1 - kept) / section.number("factor"))
    return Weight.held(section.path, _ROPE_FACTORS, factors.astype(np.float32))
