"""GGUF files held in memory, to be given one defect and written again."""

import struct
from dataclasses import dataclass, field

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from dflash_gguf.formats.draft.dialects import DIALECTS, Provenance
from dflash_gguf.formats.draft.inventory import stays_f32
from dflash_gguf.formats.gguf.entries import Entry, ValueType, encode_scalar
from dflash_gguf.formats.gguf.header import read_header
from dflash_gguf.formats.target.file import read_target

from .drafts import FEATURES, draft_weights

_ALIGNMENT = 32


@dataclass
class Tensor:
    shape: tuple
    type: int
    data: bytes
    # Added to the offset that the header states, while the data stays where it is.
    shift: int = 0


@dataclass
class Gguf:
    """The methods return `self`. A key that starts with a dot lies under the architecture."""

    entries: dict = field(default_factory=dict)
    tensors: dict = field(default_factory=dict)

    @classmethod
    def read(cls, path):
        header, raw = read_header(path), path.read_bytes()
        tensors = {
            name: Tensor(t.shape, t.type, raw[t.offset : t.offset + t.nbytes])
            for name, t in header.tensors.items()
        }
        return cls(dict(header.entries), tensors)

    def _full(self, key):
        return self.entries["general.architecture"].value + key if key.startswith(".") else key

    def key(self, key, value, kind=None):
        first = value[0] if isinstance(value, list | tuple) else value
        usual = {bool: "BOOL", int: "UINT32", float: "FLOAT32", str: "STRING"}[type(first)]
        self.entries[self._full(key)] = Entry.of(ValueType[kind or usual], value)
        return self

    def tensor(self, name, values, kind=Type.F32):
        """`values` is an array, or a shape to fill with ones."""
        values = np.ones(values, np.float32) if isinstance(values, tuple) else values
        if values.dtype == np.int64:
            self.tensors[name] = Tensor(values.shape, Type.I64, values.tobytes())
        else:
            self.tensors[name] = Tensor(values.shape, kind, gguf.quantize(values, kind).tobytes())
        return self

    def change(self, name, **fields):
        vars(self.tensors[name]).update(fields)
        return self

    def drop(self, *names):
        for name in names:
            if self.tensors.pop(name, None) is None:
                del self.entries[self._full(name)]
        return self

    def to_bytes(self):
        head = b"GGUF" + struct.pack("<IQQ", 3, len(self.tensors), len(self.entries))
        head += b"".join(entry.encode(key) for key, entry in self.entries.items())
        data = bytearray()
        for name, tensor in self.tensors.items():
            rank, offset = len(tensor.shape), len(data) + tensor.shift
            head += encode_scalar(ValueType.STRING, name)
            head += struct.pack(f"<I{rank}QIQ", rank, *tensor.shape[::-1], tensor.type, offset)
            data += tensor.data + bytes(-len(tensor.data) % _ALIGNMENT)
        return head + bytes(-len(head) % _ALIGNMENT) + data

    def write(self, path):
        path.write_bytes(self.to_bytes())
        return path


def draft_gguf(target, spec="plain", dialect="llama.cpp", kind=Type.F32):
    """A sound draft for the file `target`, from a spec or a name in `FEATURES`."""
    spec = FEATURES[spec].spec if isinstance(spec, str) else spec
    target = read_target(target)
    provenance = Provenance(target_name=target.name, target_fingerprint=target.fingerprint())
    file = Gguf(DIALECTS[dialect].metadata(spec, provenance, target.header))
    names = DIALECTS[dialect].tensor_names(spec)
    for role, values in draft_weights(spec).items():
        file.tensor(names[role], values, Type.F32 if stays_f32(role, values.shape) else kind)
    return file
