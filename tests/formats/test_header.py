import os
import struct
import tracemalloc
from pathlib import Path

import gguf
import pytest

from dflash_gguf.formats import limits
from dflash_gguf.formats.errors import DFlashError
from dflash_gguf.formats.gguf.entries import Array, ValueType, encode_scalar
from dflash_gguf.formats.gguf.header import parse_header, read_header
from support.gguf_edit import Gguf
from support.targets import Q8_0, write_target


def text(value):
    return encode_scalar(ValueType.STRING, value)


def start(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def array(item_type, count):
    return start(keys=1) + text("k") + struct.pack("<IIQ", ValueType.ARRAY, item_type, count)


def tensor(name="t", sizes=(32,), type_id=0):
    return text(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, type_id, 0)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_target(tmp_path_factory.mktemp("header") / "m.gguf", "gemma4", type=Q8_0)


def test_agrees_with_the_gguf_package(model):
    ours, theirs = read_header(model), gguf.GGUFReader(model)
    values = {k: list(v) if isinstance(v, Array) else v for k, v in ours.metadata.items()}
    assert values == {k: f.contents() for k, f in theirs.fields.items() if k[:5] != "GGUF."}
    assert [(t.name, t.shape, t.type, t.offset, t.nbytes) for t in ours.tensors.values()] == [
        (t.name, tuple(t.shape[::-1]), t.tensor_type, t.data_offset, t.n_bytes)
        for t in theirs.tensors
    ]
    assert list(ours.layout_faults()) == []


def test_entries_encode_to_the_bytes_they_came_from(model, tmp_path):
    assert Gguf.read(model).to_bytes() == model.read_bytes()
    odd = Gguf().key("k", ["\udcff", ""]).key("s", "\udc80é").write(tmp_path / "odd.gguf")
    assert b"\xff" in odd.read_bytes()
    assert Gguf.read(odd).to_bytes() == odd.read_bytes()


def test_reads_at_most_a_page_past_the_header(model):
    data, ends = model.read_bytes(), []

    def read_at(offset, size):
        ends.append(offset + size)
        return data[offset : offset + size]

    header = parse_header(read_at, len(data), model)
    assert max(ends) < header.data_offset + 4096


def test_every_cut_in_the_header_is_named(model):
    data = model.read_bytes()
    for size in range(1, read_header(model).data_offset - 32, 61):
        with pytest.raises(DFlashError, match="cut off"):
            parse_header(lambda at, n: data[at : at + n], size, model)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html>", "HTML page"),
        (struct.pack("<Q", 60) + b'{"fc.weight":', "a checkpoint"),
        (bytes(100), "starts with zeros"),
        (b"hello world", "not a GGUF file"),
        (start(version=1), "version 1"),
        (start(version=3 << 24), "big-endian"),
        (start(keys=2) + (text("k") + bytes(5)) * 2, "stands twice"),
        (start(keys=1) + text("k") + struct.pack("<I", 13), "unknown value type 13"),
        (array(ValueType.ARRAY, 1), "nests arrays"),
        (Gguf().key("general.alignment", 48).to_bytes(), "not a power of two"),
        (Gguf().key("general.alignment", "32").to_bytes(), "STRING, not UINT32"),
        (start(tensors=2) + tensor() * 2, "stands twice"),
        (start(tensors=1) + tensor(sizes=(1,) * 5), "rank"),
        (start(tensors=1) + tensor("n" * 64), "tensor name"),
        (start(tensors=1) + tensor(sizes=(33,), type_id=8), "multiples of 32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_file_gets_its_cause(content, cause, tmp_path):
    (tmp_path / "m.gguf").write_bytes(content)
    with pytest.raises(DFlashError, match=rf"m\.gguf: .*{cause}"):
        read_header(tmp_path / "m.gguf")


def test_unusable_path_gets_its_cause(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    causes = {"": "a folder", "absent": "no such file", "pipe": "regular file", "a\0": "null"}
    for name, cause in causes.items():
        with pytest.raises(DFlashError, match=cause):
            read_header(tmp_path / name)


@pytest.mark.parametrize(
    "head",
    [
        start(tensors=limits.TENSORS + 1),
        start(keys=limits.KEYS + 1),
        start(keys=1) + struct.pack("<Q", limits.KEY_BYTES + 1),
        start(keys=1) + text("k") + struct.pack("<IQ", ValueType.STRING, limits.STRING_BYTES + 1),
        array(ValueType.UINT8, limits.ARRAY_ITEMS + 1),
        array(ValueType.STRING, 2**64 - 1),
        array(ValueType.STRING, 1) + struct.pack("<Q", limits.HEADER_BYTES),
        array(ValueType.STRING, 2) + struct.pack("<Q", 2**64 - 1),
    ],
    ids=range(8),
)
def test_past_a_limit_nothing_is_allocated(head):
    def endless(offset, size):
        return head[offset : offset + size].ljust(size, b"\0")

    tracemalloc.start()
    try:
        with pytest.raises(DFlashError, match="the limit is"):
            parse_header(endless, 1 << 50, Path("huge.gguf"))
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
