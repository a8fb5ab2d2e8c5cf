"""Total tokens a second, prompts included, by the number of threads that call one engine."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import dflash_gguf as dg
from interleave import interleave, print_table, ratio
from workloads import WORKLOADS

CONTEXT = 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path)
    parser.add_argument("drafts", type=Path, nargs="*")
    parser.add_argument("--callers", type=int, nargs="+", default=(1, 2, 4, 8))
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    most, prompts = max(args.callers), WORKLOADS["mixed"]

    def total(engine: dg.Engine, callers: int, turn: int) -> float:
        # Every contender answers the same prompts. A caller takes the next when it is done.
        work = [prompts[(turn * most + i) % len(prompts)] for i in range(most)]
        started = time.perf_counter()
        with ThreadPoolExecutor(callers) as pool:
            results = list(pool.map(partial(engine.generate, max_tokens=args.max_tokens), work))
        seconds = time.perf_counter() - started
        for prompt, result in zip(work, results, strict=True):
            texts.setdefault(prompt, set()).add(result.text)
        return sum(len(result.tokens) for result in results) / seconds

    texts: dict[str, set[str]] = {}
    options = {"context": CONTEXT, "threads": args.threads}
    contenders = {
        (callers, draft): partial(
            total, dg.Engine(args.target, draft, parallel=callers, **options), callers
        )
        for callers in args.callers
        for draft in (None, *args.drafts)
    }
    seen = interleave(contenders, range(args.turns))
    rows = [
        [
            callers,
            median(seen[callers, None]),
            ratio(seen[callers, None], seen[args.callers[0], None]),
            *(ratio(seen[callers, draft], seen[callers, None]) for draft in args.drafts),
        ]
        for callers in args.callers
    ]
    with_drafts = (f"{draft.name} over no draft" for draft in args.drafts)
    print_table(["callers", "tokens/s, no draft", f"over {args.callers[0]}", *with_drafts], rows)
    print("prompts with one text:", sum(len(t) == 1 for t in texts.values()), "of", len(texts))


if __name__ == "__main__":
    main()
