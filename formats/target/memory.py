"""How much a target remembers of a sequence, and how much of it a pass reads."""

from dataclasses import dataclass
from functools import partial

from ..draft.dialects.per_layer import PATTERN
from ..gguf.entries import Array
from ..gguf.keys import HEADS, KEY_SIZE, KV_HEADS, VALUE_SIZE
from .file import TargetFile
from .head import HeadFile


def cache_sizes(target: TargetFile) -> tuple[int, int]:
    """The values that its K/V cache holds for each token, and those of its recurrent state.

    Sliding layers count in full, since libllama keeps their whole past by default.
    """
    value = partial(_value, target)
    inner, state_size = value(".ssm.inner_size"), value(".ssm.state_size")
    channels = inner + 2 * value(".ssm.group_count") * state_size
    layer_state = inner * state_size + max(value(".ssm.conv_kernel") - 1, 0) * channels
    interval = value(".full_attention_interval")
    per_token = state = 0
    for layer in range(target.layer_count - value(".attention.shared_kv_layers")):
        size = cell_size(target, layer)
        if not size or (interval and (layer + 1) % interval):
            state += layer_state
        else:
            per_token += size
    return per_token, state


def cell_size(model: TargetFile | HeadFile, layer: int) -> int:
    """The values of one token's keys and values in a layer that attends."""
    value = partial(_value, model)
    heads = value(HEADS, layer)
    stated = model.architecture + KV_HEADS in model.header.entries
    kv_heads = value(KV_HEADS, layer) if stated else heads
    suffix = "_swa" if value(PATTERN, layer) else ""
    implied = model.hidden_size // max(heads, 1)
    sizes = [value(key + suffix) or value(key) or implied for key in (KEY_SIZE, VALUE_SIZE)]
    # Latent attention caches one vector that serves as both.
    return kv_heads * (sizes[0] if value(".attention.kv_lora_rank") else sum(sizes))


def _value(model: TargetFile | HeadFile, key: str, layer: int = 0) -> int:
    stored = model.header.metadata.get(model.architecture + key)
    if isinstance(stored, Array):
        stored = stored[layer] if layer < len(stored) else 0
    return max(stored, 0) if isinstance(stored, int) else 0


@dataclass(frozen=True)
class ExpertUse:
    """How much of a mixture of experts one token wakes."""

    # The share of the experts, and their share of all the bytes that a pass of one row reads.
    chosen: float
    of_pass: float


def expert_use(target: TargetFile) -> ExpertUse:
    """From the tensors' sizes."""
    chosen, size = _experts(target)
    return ExpertUse(chosen, chosen * size / bytes_of_one_row(target))


def bytes_of_one_row(target: TargetFile) -> float:
    """The weights that a pass of one row reads."""
    chosen, size = _experts(target)
    looked_up = target.embedding.nbytes if target.embedding.name != target.head.name else 0
    return target.weight_bytes - looked_up - (1 - chosen) * size


def _experts(target: TargetFile) -> tuple[float, int]:
    """The share of them that a token chooses, and the bytes of all."""
    experts = [tensor for name, tensor in target.tensors.items() if "_exps." in name]
    used = target.header.metadata.get(f"{target.architecture}.expert_used_count")
    if not (experts and isinstance(used, int) and 0 < used < experts[0].shape[0]):
        return 1.0, 0
    return used / experts[0].shape[0], sum(tensor.nbytes for tensor in experts)
