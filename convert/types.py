"""Which ggml type each tensor gets under a `--type`, following llama.cpp's mixes."""

from dataclasses import dataclass
from typing import Literal

from gguf import GGML_QUANT_SIZES, LlamaFileType
from gguf import GGMLQuantizationType as Type

from ..formats.draft.inventory import stays_f32
from ..formats.gguf.tensor_types import TensorType
from ..formats.gguf.weights import Weight

# For rows that are no whole number of blocks.
_FALLBACKS = {Type.Q4_K: Type.Q5_0, Type.Q5_K: Type.Q5_1, Type.Q6_K: Type.Q8_0}


@dataclass(frozen=True)
class Recipe:
    """`matrix` is the usual type, `head` that of the head, `sensitive` that of some V and down."""

    file_type: LlamaFileType
    matrix: Type
    head: Type | None = None
    sensitive: Type | None = None

    def type_of(self, role: str, weight: Weight, layer_count: int) -> TensorType:
        """The type for `weight`. A table that is both embedding and head goes by `head`."""
        if weight.is_integer:
            return weight.type
        if stays_f32(role, weight.shape) or weight.shape[0] == 1:
            return Type.F32
        kind = self.matrix
        match role.split("."):
            case ["head"]:
                kind = self.head or kind
            case ["layers", layer, "v" | "down"] if _is_sensitive(int(layer), layer_count):
                kind = self.sensitive or kind
        candidates = (kind, _FALLBACKS.get(kind, kind), Type.F16)
        return next(kind for kind in candidates if weight.width % GGML_QUANT_SIZES[kind][0] == 0)


WeightType = Literal["f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0"]
DEFAULT_TYPE = "q8_0"
# For a small model as a draft. q8_0 is slower, and q4_0 guesses worse.
SMALL_MODEL_TYPE = "q4_k_m"
RECIPES = {
    "f32": Recipe(LlamaFileType.ALL_F32, Type.F32),
    "f16": Recipe(LlamaFileType.MOSTLY_F16, Type.F16),
    "bf16": Recipe(LlamaFileType.MOSTLY_BF16, Type.BF16),
    "q8_0": Recipe(LlamaFileType.MOSTLY_Q8_0, Type.Q8_0),
    "q6_k": Recipe(LlamaFileType.MOSTLY_Q6_K, Type.Q6_K),
    "q5_k_m": Recipe(LlamaFileType.MOSTLY_Q5_K_M, Type.Q5_K, Type.Q6_K, Type.Q6_K),
    "q4_k_m": Recipe(LlamaFileType.MOSTLY_Q4_K_M, Type.Q4_K, Type.Q6_K, Type.Q6_K),
    "q4_0": Recipe(LlamaFileType.MOSTLY_Q4_0, Type.Q4_0, Type.Q6_K),
}


def _is_sensitive(layer: int, count: int) -> bool:
    """The first and last eighth of the layers, and every third one between."""
    first = count // 8
    return not first <= layer < 7 * count // 8 or (layer - first) % 3 == 2
