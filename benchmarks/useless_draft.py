"""What a draft that is never right costs under `auto`, from a cold start, against no draft."""

import argparse
from functools import partial
from pathlib import Path
from statistics import median

import dflash_gguf as dg
from dflash_gguf.runtime.measure.sample_prompts import PROMPTS
from interleave import interleave, print_table, ratio

TOKENS = 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path)
    parser.add_argument("draft", type=Path, help="an untrained draft: see generated.py")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()

    def speed(draft: Path | None, prompt: str) -> float:
        # Sampled prose that may not end: it repeats little, so the lookup cannot hide the cost.
        with dg.Engine(args.target, draft, threads=args.threads) as engine:
            result = engine.generate(
                prompt, raw=True, max_tokens=TOKENS, temperature=1.2, top_k=100, seed=1
            )
        if draft:
            lengths.append(result.stats.tokens_per_round)
        counts.append(len(result.tokens))
        return result.stats.decode_tokens_per_second

    lengths: list[float] = []
    counts: list[int] = []
    prompts = [
        f"{text}\n\nHere is a long and thorough answer."
        for kind in ("explanation", "advice", "writing")
        for text in PROMPTS[kind]
    ]
    speeds = interleave(
        {"plain": partial(speed, None), "auto": partial(speed, args.draft)}, prompts * 3
    )
    print_table(
        ["tokens", "plain, tokens/s", "auto, tokens/s", "tokens a round", "auto / plain"],
        [
            [
                median(counts),
                median(speeds["plain"]),
                median(speeds["auto"]),
                median(lengths),
                ratio(speeds["auto"], speeds["plain"]),
            ]
        ],
    )


if __name__ == "__main__":
    main()
