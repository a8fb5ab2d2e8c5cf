"""Engines that answer one prompt side by side, a few tokens each, so that drift hits all alike."""

import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from statistics import fmean
from typing import TypeVar

import dflash_gguf as dg
from dflash_gguf.runtime.options import Prompt
from interleave import print_table, ratio

Name = TypeVar("Name", bound=Hashable)
Start = Callable[[Prompt], Iterator[dg.Chunk]]

TOKENS_A_TURN = 8


@dataclass
class Record:
    """One contender's decoding speed and result for each prompt."""

    speeds: list[float] = field(default_factory=list)
    results: list[dg.Result] = field(default_factory=list)

    @property
    def tokens_per_round(self) -> float:
        return fmean(n for result in self.results for n in result.stats.round_lengths)


@dataclass(frozen=True)
class Turns:
    """One answer, with its own seconds up to its first token and after that."""

    result: dg.Result
    waiting: float
    decoding: float


def side_by_side(streams: Mapping[Name, Iterator[dg.Chunk]]) -> dict[Name, Turns]:
    """Read all `streams` in turns. Each needs an engine of its own."""
    waiting, decoding, results = {}, dict.fromkeys(streams, 0.0), {}
    for name, stream in streams.items():
        started = time.perf_counter()
        next(stream)
        waiting[name] = time.perf_counter() - started
    while unfinished := [name for name in streams if name not in results]:
        for name in unfinished:
            started = time.perf_counter()
            *_, last = islice(streams[name], TOKENS_A_TURN)
            decoding[name] += time.perf_counter() - started
            if last.result:
                results[name] = last.result
    return {name: Turns(results[name], waiting[name], decoding[name]) for name in streams}


def take_turns(contenders: Mapping[Name, Start], prompts: Iterable[Prompt]) -> dict[Name, Record]:
    """The clock starts after the first token."""
    records = {name: Record() for name in contenders}
    for prompt in prompts:
        streams = {name: start(prompt) for name, start in contenders.items()}
        for name, turns in side_by_side(streams).items():
            records[name].results.append(turns.result)
            records[name].speeds.append((len(turns.result.tokens) - 1) / turns.decoding)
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
