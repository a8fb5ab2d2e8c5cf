"""`convert_model`: the library's way to write one file."""

from collections.abc import Sequence
from pathlib import Path

from ..formats.checkpoint.overrides import CausalLayers, Overrides, RopeLayout
from ..formats.errors import StrPath
from .conversion import DEFAULT_DIALECT, Conversion, DialectName, IoChoice, Progress, write_files
from .types import WeightType


def convert_model(
    source: StrPath,
    target: StrPath | None = None,
    output: StrPath | None = None,
    *,
    type: WeightType | None = None,
    dialect: DialectName = DEFAULT_DIALECT,
    io: IoChoice | None = None,
    revision: str | None = None,
    mask_token_id: int | None = None,
    target_layers: Sequence[int] | None = None,
    after_final_norm: bool | None = None,
    block_size: int | None = None,
    sample_from_anchor: bool | None = None,
    causal: CausalLayers | None = None,
    rope_theta: float | None = None,
    rope_dims: int | None = None,
    rope_layout: RopeLayout | None = None,
    embedding_scale: float | None = None,
    allow_unsupported: bool = False,
    allow_unknown_keys: bool = False,
    force: bool = False,
    progress: Progress | None = None,
) -> Path:
    """Write a draft, or a Llama or Qwen3 target, as a GGUF, and return its path.

    `source` is a checkpoint folder, a Hugging Face id or a draft GGUF. `type` defaults to q8_0,
    but a GGUF keeps its weights as they are. The other options are those of `dflash-gguf convert`.
    `progress` is called with the bytes done and the total. Unusable input raises `DFlashError`;
    doubtful input, and an engine that would compute something else, warn with `DFlashWarning`.
    """
    overrides = Overrides(
        mask_token_id=mask_token_id,
        target_layers=target_layers,
        after_final_norm=after_final_norm,
        block_size=block_size,
        sample_from_anchor=sample_from_anchor,
        causal=causal,
        rope_theta=rope_theta,
        rope_dims=rope_dims,
        rope_layout=rope_layout,
        embedding_scale=embedding_scale,
    )
    types = [type and type.lower()]
    conversion = Conversion(
        source,
        target,
        types,
        [dialect],
        io,
        revision,
        overrides,
        allow_unsupported,
        allow_unknown_keys,
    )
    [path] = write_files(conversion.plan(), output, force, progress)
    return path
