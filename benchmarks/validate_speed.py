"""`validate --header-only`, as a whole process, against `gguf.GGUFReader` opening the same pair.

The pair is generated: 250,000 tokens and as many merges in each file, and weights that are holes.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np

from dflash_gguf.formats.draft.dialects import DIALECTS
from dflash_gguf.formats.draft.dialects.provenance import Provenance
from dflash_gguf.formats.draft.inventory import tensor_shapes
from dflash_gguf.formats.draft.spec import DraftSpec, Layer, Rope
from dflash_gguf.formats.gguf.entries import Array
from dflash_gguf.formats.gguf.header import read_header
from dflash_gguf.validate import check_draft

VOCAB, HIDDEN, LAYERS = 250_000, 2560, 36
SPEC = DraftSpec(
    hidden_size=HIDDEN,
    ffn_size=9728,
    head_count=32,
    kv_head_count=8,
    head_size=128,
    vocab_size=VOCAB,
    context_length=32768,
    rms_eps=1e-6,
    block_size=16,
    mask_token_id=7,
    target_layer_ids=(1, 9, 17, 25, 33),
    layers=(Layer(),) * 5,
    rope=Rope(128, 1e6),
)


def finish(writer, shapes):
    """Write the header, and leave a hole where the weights would be."""
    for name, shape in shapes.items():
        writer.add_tensor_info(name, shape, np.dtype(np.float32), 4 * int(np.prod(shape)))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with writer.path.open("r+b") as file:
        file.truncate(max(t.offset + t.nbytes for t in read_header(writer.path).tensors.values()))
    return writer.path


def write_target(path):
    writer = gguf.GGUFWriter(path, "qwen3")
    writer.add_embedding_length(HIDDEN)
    writer.add_block_count(LAYERS)
    writer.add_context_length(SPEC.context_length)
    writer.add_head_count(SPEC.head_count)
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list([f"Ġ{i:x}" for i in range(VOCAB)])
    writer.add_token_types([1] * VOCAB)
    writer.add_token_merges([f"Ġ {i:x}" for i in range(VOCAB)])
    layers = {f"blk.{i}.part{j}.weight": (64, HIDDEN) for i in range(LAYERS) for j in range(11)}
    return finish(writer, {"token_embd.weight": (VOCAB, HIDDEN)} | layers)


def write_draft(path, target):
    dialect = DIALECTS["llama.cpp"]
    entries = dialect.metadata(SPEC, Provenance(), read_header(target))
    writer = gguf.GGUFWriter(path, entries.pop("general.architecture").value)
    for key, entry in entries.items():
        if isinstance(entry.value, Array):
            writer.add_key_value(key, entry.value.items, entry.type, entry.value.item_type)
        else:
            writer.add_key_value(key, entry.value, entry.type)
    return finish(writer, {dialect.tensor_name(r): s for r, s in tensor_shapes(SPEC).items()})


def seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def bytes_read(action):
    """What `action` reads from files, by Linux's count."""
    counter = Path("/proc/self/io")
    before = int(counter.read_text().split()[1])
    action()
    return int(counter.read_text().split()[1]) - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        target = write_target(Path(folder, "target.gguf"))
        pair = write_draft(Path(folder, "draft.gguf"), target), target
        command = [sys.executable, "-m", "dflash_gguf.cli", "validate", "--header-only"]
        command += [pair[0], "--target", target]
        ours, peer = [], []
        for _ in range(rounds):
            ours.append(seconds(lambda: subprocess.run(command, check=True, capture_output=True)))
            peer.append(seconds(lambda: [gguf.GGUFReader(path) for path in pair]))
        ours, peer = statistics.median(ours), statistics.median(peer)
        print(f"validate, whole process  {ours:6.2f} s")
        print(f"GGUFReader, opening only {peer:6.2f} s  ({peer / ours:.1f} times as long)")
        if sys.platform == "linux":
            read = bytes_read(lambda: check_draft(*pair, header_only=True))
            headers = sum(read_header(path).data_offset for path in pair)
            print(f"bytes read {read:,}; the two headers hold {headers:,}")


if __name__ == "__main__":
    main()
