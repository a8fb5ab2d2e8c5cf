"""How far a long text strays from an f32 cache in each cache type, on our kernels and on ggml's."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import dflash_gguf as dg
from dflash_gguf.cli.inputs import read_prompts
from interleave import print_table

STEP = 16


def log_probabilities(
    args: argparse.Namespace, tokens: list[int], kernels: str, cache: str
) -> NDArray[np.float64]:
    """The predictions after the last tokens, in passes as wide as a round's."""
    with dg.Target(args.target, context=len(tokens), kernels=kernels, cache_type=cache) as target:
        target.feed(tokens[: -args.scored])
        steps = range(len(tokens) - args.scored, len(tokens), STEP)
        logits = np.concatenate([target.feed(tokens[at : at + STEP], STEP)[1] for at in steps])
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path, help="in f32, so that only the cache is rounded")
    parser.add_argument("--prompt-file", required=True, help="its longest prompts are the text")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--scored", type=int, default=1024, help=f"a multiple of {STEP}")
    parser.add_argument("--kernels", nargs="+", default=["auto"])
    args = parser.parse_args()
    texts = sorted((str(line.prompt) for line in read_prompts(args.prompt_file)), key=len)
    with dg.Target(args.target, context=2) as target:
        tokens = target.tokenize("\n\n".join(reversed(texts)))[: args.tokens]
    truth = log_probabilities(args, tokens, "ggml", "f32")

    def divergence(kernels: str, cache: str) -> float:
        other = log_probabilities(args, tokens, kernels, cache)
        return float((np.exp(truth) * (truth - other)).sum(axis=1).mean())

    def rows() -> Iterator[list[object]]:
        for cache in ("f16", "q8_0"):
            stock = divergence("ggml", cache)
            for kernels in args.kernels:
                ours = divergence(kernels, cache)
                yield [cache, kernels, ours, stock, ours / stock]

    print_table(["Cache", "Kernels", "KL, ours", "KL, ggml's", "Ratio"], rows())


if __name__ == "__main__":
    main()
