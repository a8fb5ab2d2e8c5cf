"""How much a target remembers of a sequence."""

from .dialects.base import HEADS, KEY_SIZE, KV_HEADS, VALUE_SIZE
from .dialects.per_layer import PATTERN
from .entries import Array
from .target_file import TargetFile


def cache_sizes(target: TargetFile) -> tuple[int, int]:
    """The values that its K/V cache holds for each token, and those of its recurrent state.

    Sliding layers count in full, since libllama keeps their whole past by default.
    """

    def value(key: str, layer: int = 0) -> int:
        stored = target.header.metadata.get(target.architecture + key)
        if isinstance(stored, Array):
            stored = stored[layer] if layer < len(stored) else 0
        return max(stored, 0) if isinstance(stored, int) else 0

    inner, state_size = value(".ssm.inner_size"), value(".ssm.state_size")
    channels = inner + 2 * value(".ssm.group_count") * state_size
    layer_state = inner * state_size + max(value(".ssm.conv_kernel") - 1, 0) * channels
    interval = value(".full_attention_interval")
    per_token = state = 0
    for layer in range(target.layer_count - value(".attention.shared_kv_layers")):
        heads = value(HEADS, layer)
        stated = target.architecture + KV_HEADS in target.header.entries
        kv_heads = value(KV_HEADS, layer) if stated else heads
        if not kv_heads or (interval and (layer + 1) % interval):
            state += layer_state
            continue
        suffix = "_swa" if value(PATTERN, layer) else ""
        implied = target.hidden_size // max(heads, 1)
        sizes = [value(key + suffix) or value(key) or implied for key in (KEY_SIZE, VALUE_SIZE)]
        # Latent attention caches one vector that serves as both.
        per_token += kv_heads * (sizes[0] if value(".attention.kv_lora_rank") else sum(sizes))
    return per_token, state
