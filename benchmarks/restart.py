"""The first token of a long conversation's next turn: from cold, and from a prompt cache on disk.

Each answer comes from a process of its own.
"""

import argparse
import os
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import dflash_gguf as dg
from dflash_gguf.cli.inputs import read_prompts
from interleave import print_table

ANSWER = 48
Messages = list[dict[str, str]]


def conversation(target: Path, texts: list[str], length: int) -> Messages:
    """The user pastes one text after another, until they have at least `length` tokens."""
    messages: Messages = []
    with dg.Engine(target, "none", context=2, threads=1) as engine:
        for text in texts:
            messages.append({"role": "user", "content": text})
            if len(engine.tokenize(messages)) >= length:
                return messages
            messages.append({"role": "assistant", "content": "I have read it."})
    raise SystemExit(f"the prompts have fewer than {length} tokens")


def answer(
    args: argparse.Namespace, messages: Messages, cache: Path | None
) -> tuple[float, float, dg.Result]:
    """The seconds of loading, those from the request to its first token, and the result."""
    started = time.perf_counter()
    options: dict[str, Any] = {"context": args.tokens + 2048, "threads": args.threads}
    with dg.Engine(args.target, args.draft, prompt_cache=cache, **options) as engine:
        loaded = time.perf_counter()
        thinking = {"reasoning_effort": "none"} if args.no_thinking else {}
        stream = engine.stream(messages, max_tokens=ANSWER, **thinking)
        next(stream)
        first = time.perf_counter()
        *_, last = stream
    return loaded - started, first - loaded, last.result


def evict_from_memory(folder: Path) -> None:
    """So that the files have to come from the disk itself, as after a reboot."""
    os.sync()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path)
    parser.add_argument("draft", type=Path, nargs="?")
    parser.add_argument("--prompt-file", required=True)
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--no-thinking", action="store_true")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    texts = [str(line.prompt) for line in read_prompts(args.prompt_file)]

    with (
        tempfile.TemporaryDirectory() as name,
        ProcessPoolExecutor(1, max_tasks_per_child=1) as pool,
    ):
        kept, copy = Path(name, "kept"), Path(name, "copy")
        messages = pool.submit(conversation, args.target, texts, args.tokens).result()
        runs = [("The last turn, writing", pool.submit(answer, args, messages, kept).result())]
        messages.append({"role": "assistant", "content": runs[0][1][2].content})
        messages.append({"role": "user", "content": "Which of my messages was the longest?"})
        for turn in range(2 * args.turns):
            if turn == args.turns:
                runs.append(
                    ("From cold", cold := pool.submit(answer, args, messages, None).result())
                )
            # A copy, or the second run would find this turn's question too.
            shutil.rmtree(copy, ignore_errors=True)
            shutil.copytree(kept, copy)
            if from_disk := turn % 2:
                evict_from_memory(copy)
            label = "From the disk" if from_disk else "From the page cache"
            runs.append((label, pool.submit(answer, args, messages, copy).result()))
        stored = sum(path.stat().st_size for path in kept.rglob("*") if path.is_file())

    header = ["", "Tokens", "Cached", "Loading, s", "First token, s", "Sooner", "Same text"]
    rows = []
    for label, (loading, waiting, result) in runs:
        counts = result.stats.prompt_tokens, result.stats.cached_tokens
        same = result.tokens == cold[2].tokens if rows else ""
        rows.append([label, *counts, loading, waiting, cold[1] / waiting, same])
    print_table(header, rows)
    print(f"The folder holds {stored >> 20} MiB.")


if __name__ == "__main__":
    main()
