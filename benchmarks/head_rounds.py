"""Train a tiny Qwen3.5 with its MTP head, and hold our round lengths against llama-server's.

It needs what `make test` installs.
"""

import argparse
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path
from statistics import fmean

import dflash_gguf as dg
import peers
from interleave import print_table

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.toy_head import toy_text, train_toy
from support.upstream_converter import convert_all

FLAGS = "--spec-type draft-mtp --spec-draft-n-max {guesses} --spec-draft-p-min 0"
TOKENS, CALLERS = 96, 4


def their_rounds(server: peers.Server, prompt: list[int]) -> tuple[list[int], list[int]]:
    """The tokens and the round lengths. All tokens of a round come with one count of guesses."""
    body = {"prompt": prompt, "n_predict": TOKENS, "temperature": 0, "cache_prompt": False}
    body |= {"stream": True, "timings_per_token": True, "return_tokens": True}
    with server.post("/completion", body) as response:
        events = [json.loads(line[5:]) for line in response if line.startswith(b"data:")]
    events = [event for event in events if not event["stop"]]
    counts = [event["timings"].get("draft_n") for event in events[1:]]
    return [event["tokens"][0] for event in events], [len(list(g)) for _, g in groupby(counts)]


def compare(target: Path, peer: peers.Peer, width: int, prompts: list[list[int]]) -> list[object]:
    with (
        dg.Engine(target, width=width, parallel=CALLERS, threads=1) as engine,
        ThreadPoolExecutor(CALLERS) as pool,
    ):

        def our_rounds(prompt: list[int]) -> tuple[list[int], list[int]]:
            result = engine.generate(prompt, max_tokens=TOKENS)
            return result.tokens, result.stats.round_lengths

        alone, together = list(map(our_rounds, prompts)), list(pool.map(our_rounds, prompts))
    theirs = []
    for prompt in prompts:
        # A server gives a new text's first token the last state of the text before, and not zeros.
        with peers.serve(peer, target, target, 1, width) as server:
            theirs.append(their_rounds(server, prompt))
    # Without the rounds that the limit on tokens may cut short.
    ours, theirs = (
        [
            (text, [n for at, n in enumerate(ns) if sum(ns[:at]) + width < TOKENS - 2])
            for text, ns in side
        ]
        for side in (alone, theirs)
    )
    lengths = [length for _, rounds in ours for length in rounds]
    same = [
        sum(a == b for a, b in zip(*pair, strict=True))
        for pair in ((ours, theirs), (alone, together))
    ]
    return [width, len(lengths), fmean(lengths), *same]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server", help="the command of llama.cpp's llama-server")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--prompts", type=int, default=12)
    args = parser.parse_args()
    peer = peers.Peer("llama.cpp", args.llama_server, FLAGS)
    prompts = [toy_text(seed, 3)[: 20 + 3 * seed] for seed in range(1, args.prompts + 1)]
    with tempfile.TemporaryDirectory() as folder:
        [job] = train_toy(args.steps).write(Path(folder))
        convert_all(job)
        header = [
            "Width",
            "Rounds",
            "Tokens a round",
            "Answers as in llama.cpp",
            "As with 4 callers",
        ]
        print_table(header, [compare(job[1], peer, width, prompts) for width in (2, 4, 6)])


if __name__ == "__main__":
    main()
