"""lucebox."""

import math
from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType

from ...gguf.header import TensorInfo
from ...gguf.keys import KEY_SIZE, U32, KeyReader, KeyWriter
from ..spec import DraftSpec
from .base import EMBEDDING_SCALE
from .forks import Fork
from .names import SHARED

_QWEN, _GEMMA = "qwen35-dflash-draft", "gemma4-dflash-draft"


def scales_like_gemma(spec: DraftSpec) -> bool:
    """Whether the embedding scale is the root of the width, give or take bf16's rounding."""
    return math.isclose(spec.embedding_scale, math.sqrt(spec.hidden_size), rel_tol=5e-3)


class Lucebox(Fork):
    """No tokenizer, and an architecture name for each family of targets."""

    name = "lucebox"
    architectures = (_QWEN, _GEMMA)
    names = SHARED | {
        "fc": "dflash.fc.weight",
        "feature_norm": "dflash.hidden_norm.weight",
        "capture_norm.{}": "dflash.aux_hidden_norm.{}.weight",
        "markov.w1": "dflash.dspark.markov.w1",
        "markov.w2": "dflash.dspark.markov.w2",
        "confidence": "dflash.dspark.confidence.weight",
        "confidence_bias": "dflash.dspark.confidence.bias",
    }
    required_keys = (KEY_SIZE,)
    unsupported = MappingProxyType({r"dflash\.domino\..*": "a Domino head"})
    has_tokenizer = False

    def architecture_for(self, spec: DraftSpec) -> str:
        """Gemma's name makes lucebox scale the embedding by the root of the width."""
        return _GEMMA if scales_like_gemma(spec) else _QWEN

    def write(self, keys: KeyWriter, spec: DraftSpec) -> None:
        """Laguna and DSpark have switches of their own here."""
        super().write(keys, spec)
        if spec.laguna:
            keys.put(".dflash.context_kv_layer_norm", U32, 1)
        if markov := spec.markov:
            keys.put(".dflash.dspark.enabled", U32, 1)
            keys.put(".dflash.dspark.markov_rank", U32, markov.rank)
            keys.put(".dflash.dspark.vocab_size", U32, spec.vocab_size)
            if markov.confidence != "none":
                extra = markov.rank if markov.confidence == "hidden+markov" else 0
                keys.put(".dflash.dspark.confidence_dim", U32, spec.hidden_size + extra)

    def read(self, keys: KeyReader, tensors: Mapping[str, TensorInfo]) -> DraftSpec:
        """Gemma's name implies the embedding scale."""
        spec = super().read(keys, tensors)
        if keys.architecture == _GEMMA and EMBEDDING_SCALE not in keys:
            return replace(spec, embedding_scale=math.sqrt(spec.hidden_size))
        return spec
