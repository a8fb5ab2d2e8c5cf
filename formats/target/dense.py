"""A plain Llama, Qwen2 or Qwen3 model, known by having no key and no tensor beyond the usual."""

from dataclasses import dataclass

from gguf import GGMLQuantizationType as Type

from ..draft.dialects import rope
from ..draft.dialects.names import SHARED
from ..draft.inventory import plain_layer_shapes
from ..gguf import keys
from ..gguf.header import TensorInfo
from ..gguf.tensor_types import Shape
from .file import TargetFile

# By architecture, the vectors that a layer may have besides its two norms.
_OPTIONAL = {
    "llama": ("q_bias", "k_bias", "v_bias"),
    "qwen2": ("q_bias", "k_bias", "v_bias"),
    "qwen3": ("q_norm", "k_norm"),
}
_SIZES = (keys.FFN, keys.HEADS, keys.KV_HEADS, keys.KEY_SIZE, keys.VALUE_SIZE, rope.DIMS)
_KNOWN_KEYS = {*_SIZES, keys.CONTEXT, keys.HIDDEN, keys.LAYERS, keys.VOCAB, keys.EPSILON, rope.BASE}


@dataclass(frozen=True)
class DenseShape:
    """`tensors` are by role, as a draft's are. Each has the shape that these sizes call for."""

    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_size: int
    epsilon: float
    rope_theta: float
    # RoPE turns neighbouring values, and not one of each half.
    turns_neighbours: bool
    tensors: dict[str, TensorInfo]


def dense_shape(file: TargetFile) -> DenseShape | None:
    """None for any other model."""
    family = file.architecture
    stated = {
        key.removeprefix(family): value
        for key, value in file.header.metadata.items()
        if key.startswith(f"{family}.")
    }
    if family not in _OPTIONAL or not stated.keys() <= _KNOWN_KEYS or file.rotations:
        return None
    sizes = {
        key: value for key in _SIZES if isinstance(value := stated.get(key), int) and value > 0
    }
    epsilon, theta = stated.get(keys.EPSILON), stated.get(rope.BASE, 10000.0)
    if sizes.keys() != stated.keys() & _SIZES or not sizes.keys() >= {keys.FFN, keys.HEADS}:
        return None
    hidden, ffn, heads = file.hidden_size, sizes[keys.FFN], sizes[keys.HEADS]
    kv_heads, size = sizes.get(keys.KV_HEADS, heads), sizes.get(keys.KEY_SIZE, hidden // heads)
    whole_heads = size == sizes.get(keys.VALUE_SIZE, size) == sizes.get(rope.DIMS, size)
    tensors = _by_role(file, ffn, heads * size, kv_heads * size, size)
    if not (whole_heads and heads % kv_heads == 0 and tensors):
        return None
    if not (isinstance(epsilon, float) and isinstance(theta, float)):
        return None
    layers, neighbours = file.layer_count, family == "llama"
    return DenseShape(
        layers, hidden, ffn, heads, kv_heads, size, epsilon, theta, neighbours, tensors
    )


def _by_role(
    file: TargetFile, ffn: int, queries: int, values: int, head_size: int
) -> dict[str, TensorInfo] | None:
    """None if one is missing, left over or misshapen."""
    hidden = file.hidden_size
    of_layer = plain_layer_shapes(hidden, ffn, queries, values, head_size)
    of_layer |= {f"{role}_bias": of_layer[role][:1] for role in "qkv"}
    # Each role with its tensor's name, its shape and whether it must be there.
    wanted: list[tuple[str, str, Shape, bool]] = [
        ("final_norm", SHARED["final_norm"], (hidden,), True)
    ]
    if file.architecture == "llama":
        wanted.append(("rope_factors", SHARED["rope_factors"], (head_size // 2,), False))
    for role, shape in of_layer.items():
        required = not any(role in roles for roles in _OPTIONAL.values())
        if required or role in _OPTIONAL[file.architecture]:
            name = SHARED[f"layers.{{}}.{role}"]
            for layer in range(file.layer_count):
                wanted.append((f"layers.{layer}.{role}", name.format(layer), shape, required))
    found = {"embedding": file.embedding, "head": file.head}
    for role, name, shape, required in wanted:
        if tensor := file.tensors.get(name):
            if tensor.shape != shape or (len(shape) == 1 and tensor.type != Type.F32):
                return None
            found[role] = tensor
        elif required:
            return None
    return found if {tensor.name for tensor in found.values()} == file.tensors.keys() else None
