"""How far a model strays from its float original in each type, on our kernels and on ggml's."""

import argparse
import ctypes
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

import dflash_gguf as dg
from dflash_gguf.cython_ext import LIBLLAMA
from dflash_gguf.formats.gguf.tensor_types import BLOCKS, TensorType
from dflash_gguf.formats.target.file import read_target
from dflash_gguf.runtime.measure.sample_prompts import PROMPTS
from generated import WEIGHT_TYPES
from interleave import print_table

STEP = 16
TYPES = {kind.name.lower(): kind for kind in WEIGHT_TYPES if kind.name != "F32"}


def quantise(values: NDArray[np.float32], kind: TensorType) -> NDArray[np.int8]:
    """By ggml's quantiser, with every column as important as the next."""
    (rows, columns), (length, size) = values.shape, BLOCKS[kind]
    blocks, ones = np.empty((rows, columns // length * size), np.int8), np.ones(columns, np.float32)
    counts = map(ctypes.c_int64, (0, rows, columns))
    ggml = ctypes.CDLL(str(LIBLLAMA))
    ggml.ggml_quantize_chunk(int(kind), values.ctypes, blocks.ctypes, *counts, ones.ctypes)
    return blocks


def write_as(original: Path, kind: TensorType, path: Path) -> None:
    """A copy with the layers' matrices in `kind`, wherever their rows are whole blocks."""
    reader = gguf.GGUFReader(original)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(name, field.contents(), *field.types[:2])
    with ThreadPoolExecutor(2) as pool:
        quantised = {
            t.name: pool.submit(quantise, np.array(t.data), kind)
            for t in reader.tensors
            if t.name.startswith("blk.") and t.data.ndim == 2 and t.shape[0] % BLOCKS[kind][0] == 0
        }
    for t in reader.tensors:
        if t.name in quantised:
            writer.add_tensor(t.name, quantised[t.name].result(), t.data.shape, kind)
        else:
            writer.add_tensor(t.name, t.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def log_probabilities(
    path: Path, texts: list[list[int]], kernels: str, cache: str = "f16"
) -> NDArray[np.float32]:
    """The prediction after every token of every text, in passes as wide as a round's."""
    rows = []
    with dg.Target(path, context=512, kernels=kernels, cache_type=cache) as target:
        for text in texts:
            target.rewind(0)
            for at in range(0, len(text), STEP):
                rows.append(target.feed(text[at : at + STEP], len(text[at : at + STEP]))[1])
    logits = np.concatenate(rows)
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("original", type=Path, help="the target in f32")
    parser.add_argument("--types", nargs="+", choices=TYPES, default=TYPES)
    parser.add_argument("--kernels", default="auto")
    args = parser.parse_args()
    # Each prompt and the model's own answer, so that the text is such as it meets in use.
    prompts = [text for texts in PROMPTS.values() for text in texts][::2]
    options = {"temperature": 0.8, "seed": 0, "raw": not read_target(args.original).chat_template}
    with dg.Engine(args.original) as engine, dg.Target(args.original, context=64) as target:
        texts = [
            target.tokenize(f"{p}\n") + engine.generate(p, max_tokens=48, **options).tokens
            for p in prompts
        ]
    truth = log_probabilities(args.original, texts, "ggml", "f32")
    weights = np.exp(truth)

    def row(name: str) -> list[object]:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "quantised.gguf")
            write_as(args.original, TYPES[name], path)
            ours, stock = (
                float((weights * (truth - log_probabilities(path, texts, kernels))).sum(1).mean())
                for kernels in (args.kernels, "ggml")
            )
        return [name, len(truth), ours, stock, ours / stock]

    print_table(["type", "tokens", "KL, ours", "KL, ggml's", "ratio"], map(row, args.types))


if __name__ == "__main__":
    main()
