"""Finding a checkpoint's weight files, and listing the tensors in them."""

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

from gguf import GGMLQuantizationType as Type
from safetensors import SafetensorError, safe_open

from .. import limits
from ..errors import DFlashError
from ..files import explain_placeholder, read_start
from ..gguf.header import DOWNLOAD_AGAIN, TensorInfo
from ..gguf.weights import Weight, row_bytes
from ..layout import MASK_FILE, PICKLES, SAFETENSORS, TRAINING_STATE, Location
from ..text import MAX_CONFIG_BYTES, read_json
from .config import Config
from .pickles import read_pickle

_TYPES = {
    **{kind.name: kind for kind in (Type.F32, Type.F16, Type.BF16)},
    **{kind.name: kind for kind in (Type.I8, Type.I16, Type.I32, Type.I64)},
    "BOOL": Type.I8,
    "U8": Type.I8,
}
_INDEX = ".index.json"
_SHARD = re.compile(r"(.*-)([0-9]{1,5})(-of-([0-9]{1,5})\.[a-z]+)")


def _weight_files(location: Location) -> list[Path]:
    """The files that hold the weights: the one named and its fellow shards, else the folder's."""
    folder, named = location.folder, location.weights or _usual_file(location)
    if named and named.name.endswith(_INDEX):
        return _all_present(_indexed(named))
    if named and not location.weights:
        return [named]
    for suffixes in ((SAFETENSORS,), PICKLES):
        for index in _listing(folder, [suffix + _INDEX for suffix in suffixes]):
            shards = _indexed(index)
            if named is None or named in shards:
                return _all_present(shards)
        if named is None and (found := _listing(folder, suffixes)):
            usual = [path for path in found if path.stem in ("model", "pytorch_model")]
            return _all_present(usual[:1] or sorted({s for f in found for s in _fellows(f)}))
    if named is None:
        cause = "it holds no weights (*.safetensors, *.bin, *.pt)"
        raise DFlashError(folder, cause, "Download the weights into this folder.")
    return _all_present(_fellows(named))


def _usual_file(location: Location) -> Path | None:
    """The file that transformers loads. Saving again in another layout leaves the old ones."""
    folder = location.folder
    config = Config(location.config, read_json(location.config))
    if name := config.text("transformers_weights", ""):
        if Path(name).name != name or "\0" in name:
            raise config.error("transformers_weights names a file outside the config's folder")
        return folder / name
    for name in ("model.safetensors", "pytorch_model.bin"):
        if os.path.lexists(folder / name):
            return folder / name
        # Indexes come along with a download that takes the other kind of weights.
        if os.path.lexists(index := folder / (name + _INDEX)) and _listing(
            folder, [Path(name).suffix]
        ):
            return index
    return None


def read_weights(location: Location) -> dict[str, Weight]:
    """Every tensor of a checkpoint by name, none of them read yet."""
    weights: dict[str, Weight] = {}
    for path in _weight_files(location):
        for weight in read_weight_file(path):
            if weight.name in weights:
                cause = f"tensor {weight.name[:200]} is also in {weights[weight.name].path.name}"
                raise DFlashError(path, cause, "Name the file to convert instead of its folder.")
            weights[weight.name] = weight
        if len(weights) > limits.TENSORS:
            cause = f"the checkpoint has more than {limits.TENSORS} tensors"
            raise DFlashError(path, cause, "Check that this is the right model.")
    return weights


def read_weight_file(path: Path) -> list[Weight]:
    """The tensors of one safetensors file or pickle, told apart by content."""
    start = read_start(path, 1024)
    header_size = int.from_bytes(start[:8], "little")
    if start[8:9] != b"{":
        if start.startswith((b"PK\3\4", b"\x80")):
            return read_pickle(path)
        cause = "it is neither safetensors nor a PyTorch file" if start[8:] else "it is cut off"
        raise DFlashError(path, *(explain_placeholder(start) or (cause, DOWNLOAD_AGAIN)))
    if header_size > MAX_CONFIG_BYTES:
        cause = f"its header is over the limit of {MAX_CONFIG_BYTES >> 20} MiB"
        raise DFlashError(path, cause, DOWNLOAD_AGAIN)
    try:
        return _safetensors(path, 8 + header_size)
    except (SafetensorError, OSError, UnicodeError) as error:
        short = path.stat().st_size < 8 + header_size or "incomplete" in str(error).lower()
        cause = "it is cut off" if short else "it is damaged"
        raise DFlashError(path, f"{cause} ({str(error)[:200]})", DOWNLOAD_AGAIN) from None


def _safetensors(path: Path, offset: int) -> list[Weight]:
    """The library has checked that the tensors follow each other without gaps."""
    weights = []
    with safe_open(path, "numpy") as file:
        for name in file.offset_keys()[: limits.TENSORS + 1]:
            entry = file.get_slice(name)
            if entry.get_dtype() not in _TYPES:
                cause = f"tensor {name[:200]} has type {entry.get_dtype()}, which is not supported"
                raise DFlashError(path, cause, "Convert the original f32, f16 or bf16 weights.")
            kind, shape = _TYPES[entry.get_dtype()], tuple(entry.get_shape())
            nbytes = row_bytes(kind, math.prod(shape))
            weights.append(Weight.stored(TensorInfo(name, shape, kind, path, offset, nbytes)))
            offset += nbytes
    return weights


def _listing(folder: Path, endings: Sequence[str]) -> list[Path]:
    try:
        names = sorted(path.name for path in folder.iterdir())
    except OSError as error:
        cause = f"it cannot be listed ({error.strerror})"
        raise DFlashError(folder, cause, "Check its permissions.") from None
    return [
        folder / name
        for name in names
        if name.lower().endswith(tuple(endings))
        and not (name.startswith((".", MASK_FILE)) or TRAINING_STATE.match(name))
    ]


def _indexed(index: Path) -> list[Path]:
    config = Config(index, read_json(index))
    shards = config.raw("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise config.error("it has no weight_map", DOWNLOAD_AGAIN)
    for name in shards.values():
        if not isinstance(name, str) or Path(name).name != name or "\0" in name:
            raise config.error("it names a shard outside its own folder", DOWNLOAD_AGAIN)
    return [index.parent / name for name in sorted(set(shards.values()))]


def _fellows(path: Path) -> list[Path]:
    """All shards of the set that `path` is in. Sets count from 1, or at times from 0."""
    shard = _SHARD.fullmatch(path.name)
    if not shard:
        return [path]

    def numbered(number: int) -> Path:
        return path.with_name(f"{shard[1]}{number:0{len(shard[2])}}{shard[3]}")

    count = int(shard[4])
    if not numbered(0).exists():
        return [numbered(number) for number in range(1, count + 1)]
    return [numbered(number) for number in range(count + numbered(count).exists())]


def _all_present(files: list[Path]) -> list[Path]:
    for path in files:
        if len(files) > 1 and not os.path.exists(path):  # noqa: PTH110 (Path.exists can raise)
            cause = f"this shard, one of {len(files)}, is missing"
            raise DFlashError(path, cause, "Download it into the same folder.")
    return files
