"""Checkpoint schemas. Each module has `read(config, given) -> DraftSpec`."""

from collections.abc import Callable

from ..config import Config
from ..errors import warn
from ..spec import DraftSpec
from . import laguna, muse, speculators, zlab
from .backbone import Given

__all__ = ["Given", "draft_view", "read_spec", "refuse_quantised", "schema_of"]

Schema = Callable[[Config, Given], DraftSpec]

_SCHEMAS: dict[str, Schema] = {
    name: module.read for module in (zlab, laguna, muse) for name in module.ARCHITECTURES
}
# Keys of training, generation and bookkeeping, which do not change what a draft computes.
_INERT = frozenset(
    """_name_or_path _attn_implementation attention_dropout auto_map bos_token_id dtype
    eos_token_id flex_attention_backend initial_context_length initializer_range loss_decay_gamma
    max_anchors model_type num_anchors pad_token_id speculators_config speculators_version
    tie_word_embeddings torch_dtype transformers_version use_cache""".split()  # noqa: SIM905
)


def draft_view(config: Config) -> Config:
    """`config` with its nested objects in the order that every schema consults them."""
    return (
        config.section("dflash_config")
        .over(config)
        .over(config.section("transformer_layer_config"))
    )


def refuse_quantised(config: Config) -> None:
    """Packed weights and their scales would be misread as plain ones."""
    section = config.section("quantization_config")
    if "quantization_config" in config:
        method = section.text("quant_algo", section.text("quant_method", "unnamed method"))
        cause = f"pre-quantised checkpoints ({method[:80]}) are not supported"
        raise config.error(cause, "Convert the original weights, and quantise with --type.")


def schema_of(config: Config) -> Schema:
    """The reader for `config`. What is not implemented is refused by name."""
    refuse_quantised(config)
    if config.raw("projector_type") == "domino" or "gru_hidden_dim" in config:
        raise config.unsupported("Domino (a DFlash backbone with a GRU head)")
    if "kv_lora_rank" in config or config.text("attention_mode", "gqa") == "mla":
        raise config.unsupported("an MLA (multi-head latent attention) backbone")
    if any(config.integer(key, 0, low=0) for key in ("num_experts", "n_routed_experts")):
        raise config.unsupported("a mixture-of-experts backbone")
    names = config.texts("architectures")
    if speculators.KIND_KEY in config:
        return speculators.read
    if names and names[0] in _SCHEMAS:
        return _SCHEMAS[names[0]]
    if not names and "dflash_config" in config:
        return zlab.read
    if not names:
        raise config.error("it names no architecture", "Check that this is a model's config.")
    raise config.error(
        f"the architecture {names[0][:80]!r} is not a supported draft",
        "Check that draft and target are not swapped. Of targets, only Llama and Qwen3 convert "
        "here; use llama.cpp's convert_hf_to_gguf.py for others.",
    )


def read_spec(config: Config, given: Given) -> DraftSpec:
    """The draft that `config` describes, with a warning for keys that nothing here knows."""
    spec = schema_of(config)(config, given)
    if unknown := [key[:80] for key in config.unread() if key not in _INERT]:
        warn(f"{config.path}: unknown keys were ignored: {', '.join(unknown[:20])}")
    return spec
