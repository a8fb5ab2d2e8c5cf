"""How far a quantised target strays from its float original, on our kernels and on ggml's."""

import argparse
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import dflash_gguf as dg
from dflash_gguf.runtime.measure.sample_prompts import PROMPTS
from interleave import print_table

STEP = 16


def log_probabilities(
    path: Path, texts: list[list[int]], kernels: str, cache: str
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
    parser.add_argument("quantised", type=Path, nargs="+")
    args = parser.parse_args()
    # Each prompt and the model's own answer, so that the text is such as it meets in use.
    prompts = [text for texts in PROMPTS.values() for text in texts][::2]
    with dg.Engine(args.quantised[0]) as engine, dg.Target(args.quantised[0], context=64) as target:
        texts = [
            target.tokenize(f"{p}\n") + engine.generate(p, max_tokens=48).tokens for p in prompts
        ]
    truth = log_probabilities(args.original, texts, "ggml", "f32")
    rows = []
    for path in args.quantised:
        ours, stock = (
            float(
                (np.exp(truth) * (truth - log_probabilities(path, texts, kernels, "f16")))
                .sum(axis=1)
                .mean()
            )
            for kernels in ("auto", "ggml")
        )
        rows.append([path.name, len(truth), ours, stock, ours / stock])
    print_table(["file", "tokens", "KL, ours", "KL, ggml's", "ratio"], rows)


if __name__ == "__main__":
    main()
