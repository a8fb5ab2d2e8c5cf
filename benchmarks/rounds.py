"""Hold a DFlash draft's round lengths in our engine against llama-server's."""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path
from statistics import fmean

import dflash_gguf as dg
import peers
import workloads
from interleave import print_table

FLAGS = "-md {draft} --spec-type draft-dflash --spec-draft-n-max {guesses} --spec-draft-p-min 0"
HEADER = ["Width", "Rounds", "Tokens a round", "Answers as in llama.cpp", "As with 4 callers"]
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


def compare(
    target: Path, draft: Path, peer: peers.Peer, width: int, prompts: list[list[int]]
) -> list[object]:
    with (
        dg.Engine(target, draft, width=width, parallel=CALLERS, threads=1) as engine,
        ThreadPoolExecutor(CALLERS) as pool,
    ):

        def our_rounds(prompt: list[int]) -> tuple[list[int], list[int]]:
            result = engine.generate(prompt, max_tokens=TOKENS)
            return result.tokens, result.stats.round_lengths

        alone, together = list(map(our_rounds, prompts)), list(pool.map(our_rounds, prompts))
    theirs = []
    for prompt in prompts:
        # A server gives a new text's first token the last state of the text before, and not zeros.
        with peers.serve(peer, target, draft, 1, width) as server:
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
    parser.add_argument("target", type=Path, help="in F32, or the engines' texts will part")
    parser.add_argument("draft", type=Path)
    parser.add_argument("llama_server", help="the command of llama.cpp's llama-server")
    parser.add_argument("--widths", type=int, nargs="+", default=(4,))
    workloads.add_arguments(parser, 12)
    args = parser.parse_args()
    peer = peers.Peer("llama.cpp", args.llama_server, FLAGS)
    with dg.Engine(args.target, "none") as engine:
        asked = (prompt.prompt for prompt in workloads.from_arguments(args))
        prompts = [engine.tokenize([{"role": "user", "content": text}]) for text in asked]
    rows = [compare(args.target, args.draft, peer, width, prompts) for width in args.widths]
    print_table(HEADER, rows)


if __name__ == "__main__":
    main()
