"""Total tokens a second, prompts included, by the number of threads that call one engine."""

import argparse
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dflash_gguf as dg
import workloads
from dflash_gguf.runtime.options import Prompt
from interleave import print_table

CONTEXT = 2048
TOKENS_A_TURN = 48


class Callers:
    """Threads that answer `prompts` between them. Each takes the next when it is done."""

    def __init__(
        self, engine: dg.Engine, count: int, prompts: list[Prompt], max_tokens: int
    ) -> None:
        self.texts: dict[int, str] = {}
        self.seconds, self._tokens = 0.0, 0
        self._pool, waiting = ThreadPoolExecutor(count), iter(enumerate(prompts))

        def answers() -> Iterator[None]:
            for index, prompt in waiting:
                for chunk in engine.stream(prompt, max_tokens=max_tokens):
                    if chunk.result:
                        self.texts[index] = chunk.result.text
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
    workloads.add_arguments(parser, 36)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    prompts = [task.prompt for task in workloads.from_arguments(args)]

    def contender(count: int, draft: Path | None) -> Callers:
        engine = dg.Engine(
            args.target, draft, parallel=count, context=CONTEXT, threads=args.threads
        )
        return Callers(engine, count, prompts, args.max_tokens)

    rows, texts = [], []
    for count in args.callers:
        alone, *drafted = runs = [contender(count, draft) for draft in (None, *args.drafts)]
        while unfinished := [run for run in runs if len(run.texts) < len(prompts)]:
            min(unfinished, key=lambda run: run.seconds).take_turn()
        rows.append([count, alone.speed, *(run.speed / alone.speed for run in drafted)])
        print(*rows[-1], file=sys.stderr)
        texts += [run.texts for run in runs]
    with_drafts = (f"{draft.name} over no draft" for draft in args.drafts)
    print_table(["callers", "tokens/s, no draft", *with_drafts], rows)
    print("the same texts:", all(one == texts[0] for one in texts))


if __name__ == "__main__":
    main()
