"""What a target's header shows of whether our CPU kernels run all of it."""

from collections.abc import Iterator

from gguf import GGMLQuantizationType as Type

from ..gguf.keys import KEY_SIZE
from .file import TargetFile

# Those whose logits the tests hold to the same bits at every width.
TESTED = frozenset(
    {"llama", "qwen2", "qwen3", "qwen3moe", "qwen35", "qwen3next", "gemma4", "gpt-oss"}
)
_NO_KERNEL = frozenset({Type.Q8_1, Type.Q8_K, Type.F64})
_ALWAYS_ALIBI = frozenset({"bloom", "refact"})
_LARGEST_HEAD = 512


def left_to_ggml(target: TargetFile) -> Iterator[str]:
    """The parts that are known to run on ggml's kernels, whose sums depend on the width."""

    def number(key: str) -> float:
        value = target.header.metadata.get(target.architecture + key)
        return value if isinstance(value, int | float) else 0

    for kind in sorted({tensor.type for tensor in target.tensors.values()} & _NO_KERNEL):
        yield f"{kind.name} weights"
    if number(".attention.kv_lora_rank"):
        yield "latent attention (MLA)"
    elif number(KEY_SIZE) > _LARGEST_HEAD or number(KEY_SIZE) % 8:
        yield f"attention heads of {number(KEY_SIZE)}"
    if target.architecture in _ALWAYS_ALIBI or number(".attention.max_alibi_bias") > 0:
        yield "ALiBi attention"
