"""Faults of a target's header on which libllama aborts the process instead of failing.

Found by changing each key and tensor of small targets in turn. What libllama reports by itself,
such as a missing tensor, is left to it.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from gguf import GGMLQuantizationType as Type

from . import limits
from .dialects.base import HEADS, HIDDEN, KEY_SIZE, KV_HEADS, LAYERS, VALUE_SIZE
from .dialects.per_layer import PATTERN, WINDOW
from .dialects.rope import DIMS, SCALING, SECTIONS
from .draft_file import NOT_WEIGHTS
from .entries import Array, decode_text
from .header import Header, TensorInfo
from .keys import ARCHITECTURE
from .tokenizer_keys import Vocabulary

_MOST_EXPERTS = 1024
_FULL_ROTARY = frozenset({"llama", "qwen2", "qwen3", "qwen3moe", "gpt-oss"})
_HYBRID = frozenset({"qwen35", "qwen35moe", "qwen3next"})
# Other architectures have sound files that break the stricter checks.
_STUDIED = _FULL_ROTARY | _HYBRID | {"gemma4"}


class _Numbers:
    """The integers under the architecture's name. A key of another type reads as absent."""

    def __init__(self, header: Header) -> None:
        self.metadata: Mapping[str, Any] = header.metadata
        self.architecture: str = header.metadata[ARCHITECTURE]

    def get(self, key: str) -> Any:
        return self.metadata.get(self.architecture + key)

    def all(self, key: str) -> list[int]:
        value = self.get(key)
        values = value.items[: limits.LAYERS] if isinstance(value, Array) else [value]
        return [item for item in values if isinstance(item, int)]

    def one(self, key: str, default: int = 0) -> int:
        return max(self.all(key), default=default)

    def wrong(self, key: str, wanted: str) -> str:
        values = self.all(key)
        seen = "absent" if not values else values[0] if len(values) == 1 else values[:16]
        return f"{self.architecture}{key} is {seen}, and must be {wanted}"


def abort_causes(
    header: Header, tensors: Mapping[str, TensorInfo], vocabulary: Vocabulary
) -> Iterator[str]:
    """Why libllama would take the process down on this target, if it would."""
    numbers = _Numbers(header)
    yield from _check_tokens(vocabulary)
    yield from _check_experts(numbers, tensors)
    for key, value in header.metadata.items():
        if key.endswith("epsilon") and isinstance(value, float) and not value >= 0:
            yield f"{key} is {value}"
    scaling = numbers.get(SCALING + "type")
    if isinstance(scaling, str) and scaling not in ("none", "linear", "yarn", "longrope"):
        yield f"{scaling[:40]!r} is no kind of RoPE scaling"
    if numbers.one(WINDOW) > limits.POSITIONS:
        yield numbers.wrong(WINDOW, "smaller")
    studied = numbers.architecture in _STUDIED
    for name, tensor in tensors.items():
        elementwise = len(tensor.shape) == 1 or name.endswith((".bias", "ssm_conv1d.weight"))
        # A shared expert's gate is a matrix of one row.
        if elementwise and "gate_inp_shexp" not in name and (studied or "norm" in name):
            if tensor.type != Type.F32:
                yield f"{name} is {tensor.type.name}, not F32"
        elif studied and tensor.type in NOT_WEIGHTS:
            yield f"{name} is {tensor.type.name}, not a type for weights"
    if studied:
        yield from _check_attention(numbers)
    if numbers.architecture in _HYBRID:
        yield from _check_hybrid(numbers, tensors)


def _check_tokens(vocabulary: Vocabulary) -> Iterator[str]:
    # libllama reads a token up to its first zero byte, and gives the empty ones names.
    tokens = vocabulary.tokens.byte_strings()
    if b"\0" in b"".join(tokens):
        tokens = [token.partition(b"\0")[0] for token in tokens]
    tokens = list(filter(None, tokens))
    distinct = set(tokens)
    if vocabulary.kind == "llama" and not distinct & {b"<0x0A>", b"\n"}:
        yield "its SentencePiece tokenizer has no byte tokens"
    if len(distinct) < len(tokens):
        for token in tokens:
            if token not in distinct:
                yield f"the token {decode_text(token[:40])!r} stands twice"
                return
            distinct.remove(token)


def _check_experts(numbers: _Numbers, tensors: Mapping[str, TensorInfo]) -> Iterator[str]:
    count = numbers.one(".expert_count")
    if count == 1 and numbers.architecture.startswith("hunyuan"):
        return
    routed = any("ffn_gate_inp" in name or "_exps" in name for name in tensors)
    if count > _MOST_EXPERTS or (numbers.architecture in _STUDIED and bool(count) != routed):
        yield numbers.wrong(".expert_count", "that of the expert tensors")
    used = numbers.all(".expert_used_count") or [0]
    uneven = numbers.architecture in _STUDIED and len(set(used)) > 1
    if not min(count, 1) <= max(used) <= count or uneven:
        yield numbers.wrong(".expert_used_count", f"one number from {min(count, 1)} to {count}")
    groups = numbers.one(".expert_group_count")
    if (groups and groups >= count) or (groups > 1 and count % groups):
        yield numbers.wrong(".expert_group_count", f"a divisor of the {count} experts")
    if groups > 1 and not 0 < numbers.one(".expert_group_used_count") < groups:
        yield numbers.wrong(".expert_group_used_count", f"from 1 to {groups - 1}")


def _check_attention(numbers: _Numbers) -> Iterator[str]:
    architecture = numbers.architecture
    if not (heads := numbers.one(HEADS)):
        yield numbers.wrong(HEADS, "above 0")
        return
    if architecture in _FULL_ROTARY:
        for key in (HEADS, KV_HEADS):
            if len(set(numbers.all(key))) > 1:
                yield numbers.wrong(key, "the same in every layer")
    implied = numbers.one(HIDDEN) // heads
    size = numbers.one(KEY_SIZE, implied)
    if numbers.one(VALUE_SIZE, implied) != size:
        yield numbers.wrong(VALUE_SIZE, f"the keys' size, {size}")
    if architecture == "qwen2" and heads * size != numbers.one(HIDDEN):
        yield numbers.wrong(HEADS, "the width over the head size")
    dims = numbers.one(DIMS, size)
    if architecture in _FULL_ROTARY and dims != size:
        yield numbers.wrong(DIMS, f"the head size, {size}")
    elif dims % 2 or not 0 < dims <= size:
        yield numbers.wrong(DIMS, f"an even number up to the head size, {size}")
    pattern = numbers.all(PATTERN)[: numbers.one(LAYERS)]
    if architecture == "gemma4" and pattern and len(set(map(bool, pattern))) < 2:
        yield numbers.wrong(PATTERN, "a mix of sliding and full layers")


def _check_hybrid(numbers: _Numbers, names: Collection[str]) -> Iterator[str]:
    for layer in (name.removesuffix("ssm_a") for name in names if name.endswith(".ssm_a")):
        for name in (f"{layer}attn_qkv.weight", f"{layer}attn_gate.weight"):
            # Older files pack the two into one.
            if name not in names and f"{layer}ssm_in.weight" not in names:
                yield f"the tensor {name} is missing"
    if numbers.one(".full_attention_interval", 1) < 1:
        yield numbers.wrong(".full_attention_interval", "above 0")
    inner = numbers.one(".ssm.state_size") * numbers.one(".ssm.time_step_rank")
    if numbers.one(".ssm.inner_size") != inner:
        yield numbers.wrong(".ssm.inner_size", f"the heads' total size, {inner}")
    sections = numbers.all(SECTIONS)
    if sections and not (
        min(sections) >= 0 and 0 < sum(sections[:3]) <= sum(sections) <= numbers.one(KEY_SIZE)
    ):
        yield numbers.wrong(SECTIONS, "a split of the head's dimensions")
