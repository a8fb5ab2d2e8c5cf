"""Plain against drafted decoding, measured in turns on one engine, and against ggml's kernels."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from statistics import fmean
from typing import Any, Literal

from ...formats.errors import DFlashError, StrPath
from ...formats.hub.model_ref import NO_DRAFT
from ...formats.prompts import TaskPrompt
from ...validate.memory import AUTO_ROWS
from ..checks import MAX_POSITION, check_whole
from ..core.scheduler import RoundTime
from ..engine_core import EngineCore
from ..loading.load import open_pair
from ..options import THINKING, EngineArgs, Progress, Prompt, Request, Width, check_width
from ..results import Result
from ..text.job import require_answerable, require_thinking_switch
from ..text.sampling import default_sampling
from .acceptance import acceptance_by_position
from .bench_results import Benchmark, Comparison, Setting, verdict

_WARM_UP = "Explain how to sort a list of numbers, with an example in Python."
_WARM_UP_TOKENS = 48
_WIDTHS = (2, 4, 8, 16)


@dataclass(frozen=True)
class TimedAnswer:
    """One answer, with the times of its rounds and the seconds from its request to its end."""

    result: Result
    rounds: list[RoundTime]
    seconds: float


# Answers a prompt, with the options of `Engine.generate`.
Contender = Callable[..., TimedAnswer]
# Plain decoding on ggml's kernels is the one contender that is no width.
Name = Width | Literal["ggml"]


def timed(engine: EngineCore, width: Width, prompt: Prompt, **options: Any) -> TimedAnswer:
    """With its first two arguments given, a `Contender`."""
    rounds = engine.scheduler.round_times = []
    started = time.perf_counter()
    result = engine.generate(Request(prompt, width=width, **options))
    return TimedAnswer(result, rounds, time.perf_counter() - started)


def benchmark(
    target: StrPath,
    draft: StrPath | None,
    prompts: Sequence[TaskPrompt],
    *,
    widths: Sequence[Width],
    max_tokens: int,
    raw: bool,
    thinking: bool | None,
    sampled: bool,
    progress: Progress,
    **config: Any,
) -> Benchmark:
    """Measure `prompts`. `config` goes to the engine.

    Unless `thinking` picks one, a template that can think is measured both ways. With `sampled`,
    each is measured at the server's sampling too.
    """
    check_whole("max_tokens", max_tokens, 2, MAX_POSITION)
    for width in widths:
        check_width("width", width)
    target_file, opened = open_pair(target, draft)
    if not widths:
        # The lookup has no use for a fixed width.
        widths = ["auto", *(width for width in _WIDTHS if opened and width <= opened.width)]
    if not (drafted := [width for width in dict.fromkeys(widths) if width != 1]):
        raise DFlashError("width", "1 is plain decoding", "Give auto or a larger width.")
    template = None if raw else target_file.chat_template
    modes: list[bool | None] = [None]
    if thinking is not None:
        require_thinking_switch(target_file, raw)
        modes = [thinking]
    elif template and target_file.template_mentions(THINKING):
        modes = [False, True]
    rows = max(AUTO_ROWS if width == "auto" else width for width in drafted)

    cases = list(product(modes, (False, True) if sampled else (False,)))
    comparisons: list[Comparison] = []

    def advance(done: int, total: int) -> None:
        progress(len(comparisons) * total + done, len(cases) * total)

    draft = opened.file.path if opened else NO_DRAFT
    with ExitStack() as engines:
        args = EngineArgs(target_file.path, draft, width=rows, **config)
        engine = engines.enter_context(EngineCore(args))
        contenders: dict[Name, Contender] = {w: partial(timed, engine, w) for w in (1, *drafted)}
        if engine.target.compute.kernels:
            stock = EngineCore(replace(args, draft=NO_DRAFT, width=1, kernels="ggml"))
            contenders["ggml"] = partial(timed, engines.enter_context(stock), 1)
        for mode, samples in cases:
            options: dict[str, Any] = {
                # Or only the first contender would pay for reading a prompt.
                "cache_prompt": False,
                "max_tokens": max_tokens,
                "raw": template is None,
                "template_options": None if mode is None else {THINKING: mode},
            }
            if samples:
                options |= default_sampling(engine.target) | {"seed": 1}
            if not comparisons:
                # A bad line should not end a long measurement halfway.
                for prompt in prompts:
                    require_answerable(engine.target, prompt, options)
            settings, kernels = compare(contenders, prompts, advance, **options)
            comparisons.append(Comparison(mode, settings, kernels, samples))
    proposer = "the draft" if opened else "the lookup"
    return Benchmark(len(prompts), max_tokens, comparisons, verdict(comparisons, proposer))


def compare(
    contenders: dict[Name, Contender],
    prompts: Sequence[TaskPrompt],
    progress: Progress,
    **options: Any,
) -> tuple[list[Setting], float | None]:
    """Each width against width 1, and the speed of that over `ggml`'s if it is a contender.

    All are warmed up, and take turns to go first.
    """
    order = list(contenders)
    total = (len(prompts) + 1) * len(order)
    warm_up: dict[str, Any] = options | {"max_tokens": min(options["max_tokens"], _WARM_UP_TOKENS)}
    for done, name in enumerate(order):
        progress(done, total)
        contenders[name](_WARM_UP, **warm_up)
    runs: dict[Name, list[TimedAnswer]] = {name: [] for name in order}
    for index, prompt in enumerate(prompts):
        for turn in range(len(order)):
            name = order[(index + turn) % len(order)]
            runs[name].append(contenders[name](prompt.prompt, **options))
            progress((index + 1) * len(order) + turn + 1, total)
    kinds = [prompt.task for prompt in prompts]
    settings = [summarise(name, kinds, runs[name], runs[1]) for name in order if name != "ggml"]
    return settings, summarise(1, kinds, runs[1], runs["ggml"]).speedup if "ggml" in runs else None


def summarise(
    width: Width, kinds: list[str], runs: list[TimedAnswer], plain: list[TimedAnswer]
) -> Setting:
    """`runs` against those of the same prompts in `plain`. `kinds` has each prompt's kind."""
    pairs = list(zip(runs, plain, strict=True))
    by_kind: dict[str, list[tuple[TimedAnswer, TimedAnswer]]] = {}
    decoded = []
    for kind, pair in zip(kinds, pairs, strict=True):
        if all(run.result.stats.round_lengths for run in pair):
            decoded.append(pair)
            by_kind.setdefault(kind, []).append(pair)
    if not decoded:
        fix = "Raise --max-tokens, or give prompts with longer answers."
        raise DFlashError("prompts", "every answer ended at its first token", fix)
    lengths = [length for run in runs for length in run.result.stats.round_lengths]
    rounds = [one for run in runs for one in run.rounds] or [RoundTime()]
    return Setting(
        width=width,
        tokens_per_second=_speed([run for run, _ in decoded]),
        speedup=_speedup(decoded),
        speedup_by_prompt=[_speedup([pair]) for pair in decoded],
        speedup_by_kind={kind: _speedup(some) for kind, some in by_kind.items()},
        answer_seconds=fmean(run.seconds for run in runs),
        answer_speedup=_answer_speedup(decoded),
        answer_speedup_by_kind={kind: _answer_speedup(some) for kind, some in by_kind.items()},
        tokens_per_round=fmean(lengths),
        acceptance=acceptance_by_position(
            lengths, (max(lengths) if width == "auto" else width) - 1
        ),
        rows_per_round=fmean(one.rows for one in rounds),
        draft_ms=1000 * fmean(one.draft for one in rounds),
        verify_ms=1000 * fmean(one.verify for one in rounds),
        rest_ms=1000 * fmean(one.whole - one.draft - one.verify for one in rounds),
        same_text=sum(run.result.tokens == other.result.tokens for run, other in pairs),
    )


def _speed(runs: list[TimedAnswer]) -> float:
    """All tokens over all time."""
    stats = [run.result.stats for run in runs]
    seconds = sum(sum(s.round_lengths) / s.decode_tokens_per_second for s in stats)
    return sum(sum(s.round_lengths) for s in stats) / seconds


def _answer_speedup(pairs: list[tuple[TimedAnswer, TimedAnswer]]) -> float:
    return sum(plain.seconds for _, plain in pairs) / sum(run.seconds for run, _ in pairs)


def _speedup(pairs: list[tuple[TimedAnswer, TimedAnswer]]) -> float:
    return _speed([run for run, _ in pairs]) / _speed([plain for _, plain in pairs])
