"""Engines that answer one prompt side by side, a few tokens each, so that drift hits all alike."""

import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import TypeVar

import dflash_gguf as dg
from interleave import print_table, ratio

Name = TypeVar("Name", bound=Hashable)
Start = Callable[[str], Iterator[dg.Chunk]]

TOKENS_A_TURN = 8


@dataclass
class Record:
    """One contender's decoding speed and result for each prompt."""

    speeds: list[float] = field(default_factory=list)
    results: list[dg.Result] = field(default_factory=list)

    @property
    def tokens_per_round(self) -> float:
        return fmean(n for result in self.results for n in result.stats.round_lengths)


def take_turns(contenders: Mapping[Name, Start], prompts: Iterable[str]) -> dict[Name, Record]:
    """Each contender needs an engine of its own. The clock starts after the first token."""
    records = {name: Record() for name in contenders}
    for prompt in prompts:
        streams = {name: start(prompt) for name, start in contenders.items()}
        for stream in streams.values():
            next(stream)
        seconds = dict.fromkeys(streams, 0.0)
        while streams:
            for name, stream in list(streams.items()):
                started = time.perf_counter()
                chunks = [chunk for _, chunk in zip(range(TOKENS_A_TURN), stream, strict=False)]
                seconds[name] += time.perf_counter() - started
                if result := chunks[-1].result:
                    records[name].results.append(result)
                    records[name].speeds.append((len(result.tokens) - 1) / seconds[name])
                    del streams[name]
    return records


def report(records: Mapping[Name, Record], baseline: Name) -> None:
    """A row for each contender: its speed over the baseline's, prompt by prompt."""
    base, rows = records[baseline], []
    for name, record in records.items():
        ratios = [a / b for a, b in zip(record.speeds, base.speeds, strict=True)]
        same = sum(a.tokens == b.tokens for a, b in zip(record.results, base.results, strict=True))
        figures = [ratio(record.speeds, base.speeds), min(ratios), max(ratios)]
        rows.append([name, fmean(record.speeds), *figures, record.tokens_per_round, same])
    header = ["", "tokens/s", f"over {baseline}", "worst", "best", "tokens a round", "same text"]
    print_table(header, rows)
