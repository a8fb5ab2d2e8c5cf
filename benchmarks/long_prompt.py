"""Time and peak memory of a long prompt and a short answer, each set-up in a fresh process."""

import argparse
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import dflash_gguf as dg
from dflash_gguf.runtime.measure.sample_prompts import PROMPTS
from interleave import print_table

ANSWER = 64


def measure(target: Path, draft: Path | None, tokens: list[int], **options: Any) -> list[str]:
    with dg.Engine(target, draft, context=len(tokens) + ANSWER, **options) as engine:
        started = time.perf_counter()
        stats = engine.generate(tokens, max_tokens=ANSWER).stats
        seconds = time.perf_counter() - started
    # Kibibytes on Linux, bytes on macOS.
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return [
        f"{seconds:.1f}",
        f"{stats.prompt_tokens_per_second:.0f}",
        f"{stats.decode_tokens_per_second:.1f}",
        f"{peak >> (20 if sys.platform == 'darwin' else 10)}",
    ]


def prompt(target: Path, length: int) -> list[int]:
    with dg.Target(target, context=2, threads=1) as model:
        tokens = model.tokenize("\n\n".join(text for texts in PROMPTS.values() for text in texts))
    return list(islice(cycle(tokens), length))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path)
    parser.add_argument("draft", type=Path)
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()

    setups = {
        "no draft": (None, {}),
        "draft": (args.draft, {}),
        "draft, --draft-context 256": (args.draft, {"draft_context": 256}),
    }
    rows = []
    # A child inherits its parent's peak, so this process loads no model itself.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        tokens = pool.submit(prompt, args.target, args.tokens).result()
        for name, (draft, options) in setups.items():
            run = pool.submit(measure, args.target, draft, tokens, threads=args.threads, **options)
            rows.append([name, *run.result()])
    print_table(["Set-up", "Seconds", "Prompt tokens/s", "Answer tokens/s", "Peak MiB"], rows)


if __name__ == "__main__":
    main()
