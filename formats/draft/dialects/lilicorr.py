"""LiLiCorr's keys and tensor names, which only llama.cpp has defined."""

from dataclasses import astuple

from ... import limits
from ...gguf.faults import Defect
from ...gguf.keys import F32, U32, KeyReader, KeyWriter
from ..spec import Lattice

# In the order of `Lattice`'s fields. They stand under no architecture's name.
_SIZES = {
    "lilicorr.hidden_size": limits.WIDTH,
    "lilicorr.mlp_hidden_size": limits.WIDTH,
    "lilicorr.num_layers": limits.LAYERS,
    "lilicorr.num_heads": limits.HEADS,
    "lilicorr.candidate_topk": limits.CANDIDATES,
    "lilicorr.factor_dim": limits.WIDTH,
}
_FACTORS = ("lilicorr.vector_eps", "lilicorr.logit_scale")
_MODULES = {
    "token": "token_proj",
    "hidden": "pass_hidden_proj",
    "context": "context_proj",
    "slots": "slot_embedding",
    "ranks": "rank_embedding",
    "final_norm": "output_norm",
    "anchor_norm": "anchor_norm",
    "factor": "factor_input_proj",
    "incoming": "in_head",
    "outgoing": "out_head",
    "anchor": "anchor_out_head",
}
_PER_LAYER = {
    "attn_norm": "attn_norm",
    "ffn_norm": "ffn_norm",
    "o": "attn_output",
    "up": "ffn_up",
    "down": "ffn_down",
}


def write_lattice(keys: KeyWriter, lattice: Lattice) -> None:
    """Set the keys of `lattice`."""
    for key, value in zip((*_SIZES, *_FACTORS), astuple(lattice), strict=True):
        keys.put(key, U32 if key in _SIZES else F32, value)


def read_lattice(keys: KeyReader) -> Lattice | None:
    """The scorer, if the file has one."""
    if not any(key in keys for key in _SIZES):
        return None
    keys.require(*_SIZES, *_FACTORS)
    width, ffn, layers, heads, top_k, factor = (keys.count(*item) or 1 for item in _SIZES.items())
    eps, scale = (keys.real(key) or 1.0 for key in _FACTORS)
    if width % heads:
        keys.fault(Defect.KEY_VALUE, f"{heads} heads do not divide the scorer's width {width}")
    return Lattice(width, ffn, layers, heads, top_k, factor, eps, scale)


def lattice_names(lattice: Lattice, backbone_layers: int) -> dict[str, str]:
    """Role to name. Its layers, then its MLP of statistics, count on from the backbone's."""
    modules = {role: f"lilicorr.{name}" for role, name in _MODULES.items()}
    for i in range(lattice.layer_count):
        modules[f"{i}.qkv"] = f"lilicorr.layers.{i}.attn.in_proj"
        modules |= {f"{i}.{r}": f"blk.{backbone_layers + i}.{n}" for r, n in _PER_LAYER.items()}
    for part in ("norm", "up", "down"):
        modules[f"stats_{part}"] = f"blk.{backbone_layers + lattice.layer_count}.ffn_{part}"
    names = {"lattice.attention": "lilicorr.attention_bias.bias"}
    for role, module in modules.items():
        names[f"lattice.{role}"] = f"{module}.weight"
        names[f"lattice.{role}_bias"] = f"{module}.bias"
    return names
