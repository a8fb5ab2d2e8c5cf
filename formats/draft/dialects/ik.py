"""ik_llama.cpp."""

from typing import ClassVar

from ..spec import DraftSpec
from .base import Dialect
from .forks import FEATURE_WIDTH, Fork
from .names import SHARED


class Ik(Fork):
    """Note `post_attention_norm`: in llama.cpp that name is another tensor."""

    name: ClassVar[str] = "ik"
    architectures = ("dflash-draft",)
    names = SHARED | {
        "fc": "dflash_fc.weight",
        "feature_norm": "dflash_hidden_norm.weight",
        "layers.{}.ffn_norm": "blk.{}.post_attention_norm.weight",
        "layers.{}.attn_post_norm": "blk.{}.attn_post_norm.weight",
    }
    required_keys = (*Dialect.required_keys, FEATURE_WIDTH)
    ties_head = True

    def causal_flag(self, spec: DraftSpec) -> bool:
        """ik loads no Laguna draft without the flag."""
        return spec.laguna or super().causal_flag(spec)
