"""The trained draft in the real engine, against plain decoding and the lookup alone."""

import time
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace

from ..runtime.engine_core import EngineCore
from ..runtime.measure.bench import TimedAnswer, summarise
from ..runtime.options import Request, Width
from .prompts import HELD_OUT, Source, said_by

_LEAST_PROMPTS = 3
_MOST_TOKENS = 128
_WIDTHS: dict[str, Width] = {"plain": 1, "lookup": "auto", "draft": "auto"}


@dataclass(frozen=True)
class Speed:
    """Decoding speeds over plain decoding's."""

    prompts: int
    speedup: float
    worst_speedup: float
    lookup_speedup: float
    pays: bool


def measure(engine: EngineCore, source: Source, go_on: Callable[[], bool]) -> Speed:
    """The three take turns to go first on each held-out prompt, for as long as `go_on()`."""
    scheduler = engine.scheduler
    # A second engine, for the lookup alone, would double the memory.
    drafting, alone = (scheduler.draft, scheduler.planner), (None, deepcopy(scheduler.planner))

    def answer(name: str, request: Request) -> TimedAnswer:
        scheduler.draft, scheduler.planner = drafting if name == "draft" else alone
        most = min(request.max_tokens or _MOST_TOKENS, _MOST_TOKENS)
        request = replace(request, width=_WIDTHS[name], max_tokens=most, cache_prompt=False)
        started = time.perf_counter()
        return TimedAnswer(engine.generate(request), [], time.perf_counter() - started)

    names = list(_WIDTHS)
    runs: dict[str, list[TimedAnswer]] = {name: [] for name in names}
    for at, request in enumerate(_held_out_requests(engine, source)):
        if at == 0:
            # The planners have to learn this machine first.
            answer("draft", request)
            answer("lookup", request)
        for name in names[at % 3 :] + names[: at % 3]:
            runs[name].append(answer(name, request))
        if at + 1 >= _LEAST_PROMPTS and not go_on():
            break
    kinds = [""] * len(runs["plain"])
    drafted, copied = (
        summarise("auto", kinds, runs[n], runs["plain"]) for n in ("draft", "lookup")
    )
    # The lookup is free, so a draft has to beat that too.
    pays = drafted.pays and summarise("auto", kinds, runs["draft"], runs["lookup"]).pays
    worst = min(drafted.speedup_by_prompt)
    return Speed(len(drafted.speedup_by_prompt), drafted.speedup, worst, copied.speedup, pays)


def _held_out_requests(engine: EngineCore, source: Source) -> Iterator[Request]:
    for number in HELD_OUT:
        asking = source.ask(engine.target, number)
        try:
            request = next(asking)
            while True:
                request = asking.send(said_by(engine.target, engine.generate(request).tokens))
        except StopIteration as end:
            if end.value:
                yield end.value
