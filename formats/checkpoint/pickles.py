"""PyTorch's pickled files, read without running any code in them."""

import pickle
import warnings
import zipfile
from pathlib import Path

from gguf import GGMLQuantizationType as Type

from ..errors import DFlashError
from ..gguf.header import DOWNLOAD_AGAIN
from ..gguf.weights import Rows, Weight

_TYPES = {
    "torch.float32": Type.F32,
    "torch.float16": Type.F16,
    "torch.bfloat16": Type.BF16,
    "torch.int64": Type.I64,
    "torch.int32": Type.I32,
    "torch.int16": Type.I16,
    "torch.int8": Type.I8,
    "torch.uint8": Type.I8,
    "torch.bool": Type.I8,
}
_EXPORT = "Use a safetensors export of the model."


def load_pickle(path: Path) -> dict[object, object]:
    """The dictionary in a pickle that holds only tensors and plain values."""
    try:
        import torch
    except ImportError:
        fix = "Run: pip install 'dflash-gguf[torch]'"
        raise DFlashError(path, "reading a PyTorch pickle needs torch", fix) from None
    try:
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        cause = "it holds more than tensors, and loading it could run code"
        raise DFlashError(path, cause, _EXPORT) from None
    except Exception:  # torch has no error type of its own for a damaged file
        raise DFlashError(path, "it is damaged or cut off", DOWNLOAD_AGAIN) from None
    if not isinstance(content, dict):
        raise DFlashError(path, "it does not hold named tensors", _EXPORT)
    return content


def read_pickle(path: Path) -> list[Weight]:
    """The tensors of a pickled state dict."""
    content = load_pickle(path)
    for wrapper in ("state_dict", "model_state_dict", "model"):
        if isinstance(inner := content.get(wrapper), dict):
            content = inner
    return [pickled_weight(path, str(name), value) for name, value in content.items()]


def pickled_weight(path: Path, name: str, value: object) -> Weight:
    """One entry of `load_pickle`, which must be a dense tensor."""
    import torch

    if (
        not isinstance(value, torch.Tensor)
        or str(value.dtype) not in _TYPES
        or value.layout != torch.strided
        or value.is_meta
        or value.is_nested
    ):
        raise DFlashError(path, f"{name[:200]} is not a plain f32, f16 or bf16 tensor", _EXPORT)
    tensor = value.detach()

    def read(start: int, stop: int) -> Rows:
        rows = tensor[start:stop].clone(memory_format=torch.contiguous_format)
        data: Rows = rows.view(-1).view(torch.uint8).numpy()
        return data.reshape(stop - start, -1)

    return Weight(path, name, tuple(tensor.shape), _TYPES[str(tensor.dtype)], read)
