"""Qwen3-4B's shape in each weight type: a pass's speed over ggml's kernels, and peak memory."""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from generated import SHAPES, WEIGHT_TYPES
from interleave import interleave, print_table, ratio
from passes import load, milliseconds
from peers import peak_memory

ROWS = (1, 4, 16)
CONTEXT = 4096
PROMPT_LENGTH = 64
PROMPT = " ab" * PROMPT_LENGTH


def memory_at_first_output(command: list[str], echoed: int = 0) -> float:
    """The peak of a program that has read the prompt and begun to answer."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout and process.stdout.read(echoed + 8)
        peak = peak_memory(process.pid)
        process.kill()
    return peak


def memory_ratio(path: Path, llama_simple: str) -> float:
    ours = [
        str(Path(sys.executable).with_name("dflash-gguf")),
        "run",
        "--target",
        str(path),
        "--raw",
        PROMPT,
    ]
    theirs = [llama_simple, "-m", str(path), "-n", str(CONTEXT - PROMPT_LENGTH), PROMPT]
    return memory_at_first_output([*ours, "--context", str(CONTEXT)]) / memory_at_first_output(
        theirs, len(PROMPT)
    )


def speed_ratios(path: Path, args: argparse.Namespace) -> list[float]:
    models = {kernels: load(path, kernels, args.threads) for kernels in (args.kernels, "ggml")}
    ratios = []
    for rows in ROWS:
        contenders = {name: partial(milliseconds, model, rows) for name, model in models.items()}
        seen = interleave(contenders, range(args.turns))
        ratios.append(ratio(seen["ggml"], seen[args.kernels]))
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-simple", required=True, help="llama.cpp's smallest program")
    parser.add_argument("--shapes", nargs="+", default=[kind.name.lower() for kind in WEIGHT_TYPES])
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()

    def row(shape: str) -> list[object]:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "target.gguf")
            SHAPES[shape].write(path)
            return [shape, *speed_ratios(path, args), memory_ratio(path, args.llama_simple)]

    print_table(["Rows", *ROWS, "Memory over llama.cpp's"], map(row, args.shapes))


if __name__ == "__main__":
    main()
