"""Total tokens a second, prompts included, by the number of threads that call one engine."""

import argparse
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dflash_gguf as dg
from interleave import print_table
from workloads import WORKLOADS

CONTEXT = 256
TOKENS_A_TURN = 48


class Callers:
    """Threads that answer `prompts` between them. Each takes the next when it is done."""

    def __init__(self, engine: dg.Engine, count: int, prompts: list[str], max_tokens: int) -> None:
        self.texts: dict[str, str] = {}
        self.seconds, self._tokens = 0.0, 0
        self._pool, waiting = ThreadPoolExecutor(count), iter(prompts)

        def answers() -> Iterator[None]:
            for prompt in waiting:
                for chunk in engine.stream(prompt, max_tokens=max_tokens):
                    if chunk.result:
                        self.texts[prompt] = chunk.result.text
                    else:
                        self._tokens += 1
                        yield

        self._callers = [answers() for _ in range(count)]

    @property
    def speed(self) -> float:
        return self._tokens / self.seconds

    def take_turn(self) -> None:
        """Run all callers for a few tokens, so that every contender meets the same drift."""
        goal, started = self._tokens + TOKENS_A_TURN, time.perf_counter()

        def call(answers: Iterator[None]) -> None:
            for _ in answers:
                if self._tokens >= goal:
                    return

        list(self._pool.map(call, self._callers))
        self.seconds += time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path)
    parser.add_argument("drafts", type=Path, nargs="*")
    parser.add_argument("--callers", type=int, nargs="+", default=(1, 2, 4, 8))
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    prompts = WORKLOADS["mixed"][: args.prompts]

    def contender(count: int, draft: Path | None) -> Callers:
        engine = dg.Engine(
            args.target, draft, parallel=count, context=CONTEXT, threads=args.threads
        )
        return Callers(engine, count, prompts, args.max_tokens)

    runs = {(n, draft): contender(n, draft) for n in args.callers for draft in (None, *args.drafts)}
    while unfinished := [run for run in runs.values() if len(run.texts) < len(prompts)]:
        for run in unfinished:
            run.take_turn()

    first = runs[args.callers[0], None]
    rows = [
        [
            count,
            runs[count, None].speed,
            runs[count, None].speed / first.speed,
            *(runs[count, draft].speed / runs[count, None].speed for draft in args.drafts),
        ]
        for count in args.callers
    ]
    with_drafts = (f"{draft.name} over no draft" for draft in args.drafts)
    print_table(["callers", "tokens/s, no draft", f"over {args.callers[0]}", *with_drafts], rows)
    print("the same texts:", all(run.texts == first.texts for run in runs.values()))


if __name__ == "__main__":
    main()
