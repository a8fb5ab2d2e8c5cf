"""A LoRA adapter's GGUF, checked against its target."""

from dataclasses import replace

from ..draft.other_ggufs import LORA, other_kind
from ..errors import DFlashError, StrPath, warn
from ..files import user_path
from ..gguf.header import read_header
from ..gguf.keys import ARCHITECTURE
from .file import TargetFile, refuse_layout_faults

RIGHT_BASE = "Use an adapter that was trained on this model."
_CONVERT = "Make one with llama.cpp's convert_lora_to_gguf.py."


def with_adapter(target: TargetFile, name: StrPath) -> TargetFile:
    """Whether each of its matrices fits is for libllama to say."""
    if (path := user_path(name)).is_dir():
        raise DFlashError(name, "it is a folder, and not an adapter's GGUF", _CONVERT)
    header = read_header(path)
    if other_kind([header]) != LORA:
        raise DFlashError(name, "it is not a LoRA adapter", _CONVERT)
    refuse_layout_faults([header])
    if (made_for := str(header.metadata.get(ARCHITECTURE))) != target.architecture:
        cause = f"it is for a {made_for:.40} model, and the target is a {target.architecture:.40}"
        raise DFlashError(name, cause, RIGHT_BASE)
    if "adapter.alora.invocation_tokens" in header.metadata:
        cause = "it is an activated LoRA, which may apply only after its invocation tokens"
        raise DFlashError(name, cause, "Run it in llama-server.")
    if any(tensor.endswith("_norm.weight") for tensor in header.tensors):
        warn(f"{path}: libllama does not apply its norm weights; merge it into the model for those")
    return replace(target, adapter=path)
