"""Weights to their output bytes, piece by piece on all cores, in order."""

import math
import os
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from gguf import GGMLQuantizationType as Type

from ..formats.cgroups import cpu_quotas
from ..formats.errors import DFlashError
from ..formats.gguf.tensor_types import TensorType
from ..formats.gguf.weights import F16_MAX, Rows
from ..formats.gguf.writer import Planned
from ..formats.install import has_runtime

if has_runtime():
    from ..cython_ext.quantize import recode
else:
    from .numpy_quantize import recode

_LIMITS: dict[TensorType, float] = {
    Type.F32: 3.4028234e38,
    Type.BF16: 3.3895313e38,
    Type.F16: F16_MAX,
    Type.Q5_1: F16_MAX,
}
# Other types keep a block's scale in f16, and that is at most an eighth of its largest value.
_BLOCK_LIMIT = 8 * F16_MAX


def encode(tensors: Iterable[Planned]) -> Generator[Rows, None, None]:
    """The pieces of each tensor in turn. Only a few are in memory at once."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    cores = max(1, min([cores, *cpu_quotas()]))
    pending: deque[Future[Rows]] = deque()
    with ThreadPoolExecutor(cores) as pool:
        for tensor in tensors:
            for start, stop in tensor.weight.pieces():
                pending.append(pool.submit(_encode_rows, tensor, start, stop))
                if len(pending) > 2 * cores:
                    yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _encode_rows(tensor: Planned, start: int, stop: int) -> Rows:
    weight, kind = tensor.weight, tensor.type
    rows = weight.read(start, stop)
    if weight.is_integer:
        return rows
    copied = kind == weight.type and weight.scale == 1
    limit = _LIMITS[Type.F32] if copied else _LIMITS.get(kind, _BLOCK_LIMIT)
    try:
        return recode(rows, weight.type, kind, weight.width, limit, weight.scale)
    except OverflowError as error:
        peak = error.args[0]
        if math.isfinite(peak):
            cause = f"tensor {weight.name} reaches {peak:g}, which overflows {kind.name}"
            raise DFlashError(weight.path, cause, "Use --type bf16 or f32.") from None
        cause = f"tensor {weight.name} holds a NaN or an infinity"
        raise DFlashError(
            weight.path, cause, "Download it again, or take another checkpoint."
        ) from None
    except ValueError:
        cause = f"tensor {weight.name} has type {weight.type.name}, which ggml cannot read"
        raise DFlashError(weight.path, cause, "Use a file of a more common type.") from None
