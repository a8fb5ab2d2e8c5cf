"""A dense Llama or Qwen3 checkpoint, as the keys and tensors of a target GGUF."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from . import limits
from .checkpoint import by_role, check_inventory
from .config import Config
from .dialects import base
from .dialects.names import SHARED
from .dialects.rope import write_rope
from .errors import RoleError
from .fingerprint import layout_hash
from .header import Header
from .hub import Location
from .inventory import tensor_shapes
from .keys import F32, NAME, STRING, KeyWriter
from .schemas import is_draft_config
from .schemas.backbone import FULL, MAX_VOCABULARY, layer_count, read_layers
from .schemas.base import class_name
from .schemas.rope import frequency_factors, has_frequency_factors, read_rope, rope_section
from .schemas.unsupported import refuse_quantised
from .spec import DraftSpec, Layer
from .tokenizer import ELSEWHERE, read_tokenizer
from .tokenizer_keys import TOKENS
from .weights import Weight

_ARCHITECTURES = ("llama", "qwen3")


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
    section = rope_section(config, FULL)
    rope = read_rope(config.with_defaults(rope_theta=1e4), section, head_size)
    bias = config.flag("attention_bias", False)
    beyond_libllama = {
        "an activation other than SiLU": config.text("hidden_act", "silu") != "silu",
        "sliding attention": any(layer.window for layer in read_layers(config)),
        "MLP biases": config.flag("mlp_bias", False),
        "attention biases": bias and not llama,
        "uneven sharing of KV heads": heads % kv_heads,
        "a factor for each RoPE frequency": has_frequency_factors(section) and not llama,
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
