"""Files past a limit are refused by a process that has little memory and little time."""

import struct
import subprocess
import sys

import pytest

from dflash_gguf.formats import limits, text
from dflash_gguf.formats.gguf.entries import ValueType, encode_scalar

# Once the imports are done, the kernel allows 128 MiB and 5 s of CPU time more.
CAPPED = """
import resource, sys, time
from pathlib import Path
from dflash_gguf.formats.errors import DFlashError
from dflash_gguf.formats.gguf.header import read_header
from dflash_gguf.formats.text import read_json
from dflash_gguf.formats.checkpoint.weight_files import read_weight_file

mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + (128 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 5,) * 2)
readers = {".gguf": read_header, ".json": read_json, ".safetensors": read_weight_file}
for path in map(Path, sys.argv[1:]):
    try:
        readers[path.suffix](path)
        print("accepted")
    except DFlashError as error:
        print(error.cause)
"""
GIB = 1 << 30


def gguf(tensors=0, keys=0):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


def entry(codes, *values):
    return gguf(keys=1) + encode_scalar(ValueType.STRING, "k") + struct.pack(codes, *values)


def strings(count):
    return entry("<IIQ", ValueType.ARRAY, ValueType.STRING, count)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_refusals_are_quick_and_need_little_memory(tmp_path):
    # Each file's start, the size to which a hole extends it, and its refusal.
    cases = {
        "tensors.gguf": (gguf(tensors=1 << 24), GIB, "number of tensors"),
        "keys.gguf": (gguf(keys=1 << 24), GIB, "number of keys"),
        "string.gguf": (entry("<IQ", ValueType.STRING, GIB // 2), GIB, "the length of k"),
        "array.gguf": (strings(1 << 26), GIB, "array items"),
        "header.gguf": (strings(1) + struct.pack("<Q", GIB // 2), GIB, "size in bytes"),
        "large.json": (b"{", GIB, "over the limit"),
        "values.json": (b"[" + b"[]," * (limits.ARRAY_ITEMS // 2 + 1), 0, "too many values"),
        "deep.json": (b"[" * (1 << 20), 0, f"deeper than {text.MAX_JSON_DEPTH}"),
        "header.safetensors": (struct.pack("<Q", GIB // 2) + b"{", GIB, "over the limit"),
    }
    for name, (start, size, _) in cases.items():
        with (tmp_path / name).open("wb") as file:
            file.write(start)
            file.truncate(max(size, len(start)))

    printed = subprocess.check_output(
        [sys.executable, "-c", CAPPED, *cases], cwd=tmp_path, text=True
    )
    for (*_, cause), line in zip(cases.values(), printed.splitlines(), strict=True):
        assert cause in line
