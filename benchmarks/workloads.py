"""The prompts that the benchmarks answer: from a file such as Spec-Bench's, or built-in ones."""

import argparse

from dflash_gguf.cli.inputs import read_prompts
from dflash_gguf.formats.prompts import TaskPrompt, spread
from dflash_gguf.runtime.measure.sample_prompts import BUILT_IN

# Constants are tuned on every other line of a file, and figures are reported on the rest.
SPLITS = {"report": slice(0, None, 2), "tune": slice(1, None, 2), "all": slice(None)}


def add_arguments(parser: argparse.ArgumentParser, count: int) -> None:
    """`count` is how many prompts are taken by default."""
    parser.add_argument("--prompt-file", help="as for dflash-gguf bench")
    parser.add_argument("--prompts", type=int, default=count, help="from each task in turn")
    parser.add_argument("--split", choices=SPLITS, default="report", help="of the file's lines")


def from_arguments(args: argparse.Namespace) -> list[TaskPrompt]:
    """The prompts that those options ask for."""
    if args.prompt_file is None:
        return spread(BUILT_IN, args.prompts)
    return spread(read_prompts(args.prompt_file)[SPLITS[args.split]], args.prompts)
