"""Decoding speed of a trained pair on mixed prompts: `auto` against each width and each peer."""

import argparse
from contextlib import ExitStack
from functools import partial
from statistics import median

import dflash_gguf as dg
import peers
from dflash_gguf.runtime.measure.sample_prompts import spread
from dflash_gguf.runtime.options import Width
from interleave import bar_chart, interleave, print_table, ratio

AUTO = "dflash-gguf, auto"
PLAIN = "dflash-gguf, plain"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    peers.add_arguments(parser)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--prompts", type=int, default=24)
    parser.add_argument("--widths", type=int, nargs="+", default=range(1, 9))
    parser.add_argument("--peer-widths", type=int, nargs="+", default=(1, 2, 3, 4, 8))
    args = parser.parse_args()
    kinds, texts = zip(*spread(args.prompts), strict=True)
    with dg.Engine(args.target, context=64) as engine:
        prompts = [engine.tokenize([{"role": "user", "content": text}]) for text in texts]
    answers: dict[tuple[int, ...], set[tuple[int, ...]]] = {}
    lengths: dict[Width, list[int]] = {}

    def ours(engine: dg.Engine, width: Width, tokens: list[int]) -> float:
        result = engine.generate(tokens, width=width, max_tokens=args.max_tokens)
        answers.setdefault(tuple(tokens), set()).add(tuple(result.tokens))
        lengths.setdefault(width, []).extend(result.stats.round_lengths)
        return result.stats.decode_tokens_per_second

    def theirs(server: peers.Server, tokens: list[int]) -> float:
        timings = server.timings(tokens, args.max_tokens)
        # The first token comes from the prompt's pass, before the clock starts.
        return float(1000 * (timings["predicted_n"] - 1) / timings["predicted_ms"])

    def setting(name: str, width: int) -> str:
        return f"{name}, " + ("plain" if width == 1 else f"width {width}")

    others = peers.from_arguments(args)
    with ExitStack() as stack:
        engine = stack.enter_context(
            dg.Engine(args.target, args.draft, context=peers.CONTEXT, threads=args.threads)
        )
        contenders = {AUTO: partial(ours, engine, "auto")}
        contenders |= {
            setting("dflash-gguf", width): partial(ours, engine, width) for width in args.widths
        }
        for peer in others:
            for width in args.peer_widths:
                server = stack.enter_context(
                    peers.serve(peer, args.target, args.draft, args.threads, width)
                )
                contenders[setting(peer.name, width)] = partial(theirs, server)
        speeds = interleave(contenders, prompts)

    structured = [kind in ("code", "arithmetic") for kind in kinds]
    groups = {
        "all": [True] * len(kinds),
        "code and arithmetic": structured,
        "prose": [not s for s in structured],
    }

    def over(name: str, other: str) -> list[float]:
        return [
            ratio(
                *(
                    [speed for speed, kept in zip(speeds[n], keep, strict=True) if kept]
                    for n in (name, other)
                )
            )
            for keep in groups.values()
        ]

    def compare(name: str, rivals: list[str]) -> None:
        rows = []
        for rival in rivals:
            by_prompt = [a / b for a, b in zip(speeds[name], speeds[rival], strict=True)]
            rows.append(
                [rival, median(speeds[rival]), *over(name, rival), min(by_prompt), max(by_prompt)]
            )
        print_table([f"{name} over", "its tokens/s", *groups, "worst prompt", "best"], rows)

    compare(AUTO, list(speeds))
    # Plain against plain is what the kernels alone give.
    if PLAIN in speeds:
        compare(PLAIN, [name for name in speeds if name.endswith(", plain")])
    print("tokens a round:", {width: round(sum(n) / len(n), 2) for width, n in lengths.items()})
    print(
        "prompts with one text at every width:",
        sum(len(texts) == 1 for texts in answers.values()),
        "of",
        len(answers),
    )
    if args.plot:
        best = [
            min(
                (name for name in speeds if name.startswith(f"{engine_name}, ") and name != AUTO),
                key=lambda name: over(AUTO, name)[0],
            )
            for engine_name in (*(peer.name for peer in others), "dflash-gguf")
        ]
        bars = {name: over(name, best[0]) for name in (AUTO, *best[:0:-1])}
        bar_chart(
            args.plot,
            f"Decoding speed over that of {best[0]} (its best setting)",
            list(groups),
            bars,
        )


if __name__ == "__main__":
    main()
