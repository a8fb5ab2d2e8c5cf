"""Plain against drafted decoding, measured in turns on one engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from ..formats.errors import DFlashError, StrPath
from .acceptance import acceptance_by_position
from .bench_results import Benchmark, Comparison, Setting, verdict
from .checks import MAX_POSITION, check_whole
from .loading import open_pair
from .options import THINKING, Width, check_width
from .planner import AUTO_ROWS
from .results import Result
from .round_times import RoundTime, TimedEngine

Progress = Callable[[int, int], object]

_WARM_UP = "Explain how to sort a list of numbers, with an example in Python."
_WARM_UP_TOKENS = 48
_WIDTHS = (2, 4, 8, 16)


@dataclass(frozen=True)
class _Run:
    kind: str
    result: Result
    rounds: list[RoundTime]


def benchmark(
    target: StrPath,
    draft: StrPath,
    prompts: Sequence[tuple[str, str]],
    *,
    widths: Sequence[Width] = (),
    max_tokens: int,
    raw: bool = False,
    thinking: bool | None = None,
    progress: Progress | None = None,
    **setup: Any,
) -> Benchmark:
    """Measure `prompts`, each with its kind. `setup` goes to the engine.

    Unless `thinking` picks one, a template that can think is measured both ways.
    """
    check_whole("max_tokens", max_tokens, 2, MAX_POSITION)
    for width in widths:
        check_width(width)
    target_file, draft_file = open_pair(target, draft)
    assert draft_file is not None
    widths = widths or ["auto", *(w for w in _WIDTHS if w <= draft_file.spec.block_size)]
    if not (drafted := [width for width in dict.fromkeys(widths) if width != 1]):
        raise DFlashError("width", "1 is plain decoding", "Give auto or a larger width.")
    template = None if raw else target_file.chat_template
    modes: list[bool | None] = [None]
    if template and target_file.template_mentions(THINKING):
        modes = [False, True] if thinking is None else [thinking]
    elif thinking is not None:
        cause = "no chat template with enable_thinking is in use"
        raise DFlashError("--thinking", cause, "Leave the flag out.")
    rows = max(AUTO_ROWS if width == "auto" else width for width in drafted)

    comparisons: list[Comparison] = []

    def advance(done: int, total: int) -> None:
        if progress:
            progress(len(comparisons) * total + done, len(modes) * total)

    with TimedEngine(target_file.path, draft_file.path, width=rows, **setup) as engine:
        for mode in modes:
            settings = compare(
                engine,
                prompts,
                drafted,
                advance,
                max_tokens=max_tokens,
                raw=template is None,
                template_options=None if mode is None else {THINKING: mode},
            )
            comparisons.append(Comparison(mode, settings))
    return Benchmark(len(prompts), max_tokens, comparisons, verdict(comparisons))


def compare(
    engine: TimedEngine,
    prompts: Sequence[tuple[str, str]],
    widths: Sequence[Width],
    progress: Progress,
    **options: Any,
) -> list[Setting]:
    """Plain decoding, then each of `widths`. All are warmed up, and take turns to go first."""
    order: list[Width] = [1, *widths]
    total = (len(prompts) + 1) * len(order)
    warm_up: dict[str, Any] = options | {"max_tokens": min(options["max_tokens"], _WARM_UP_TOKENS)}
    for done, width in enumerate(order):
        progress(done, total)
        engine.generate(_WARM_UP, **warm_up, width=width)
    runs: dict[Width, list[_Run]] = {width: [] for width in order}
    for index, (kind, prompt) in enumerate(prompts):
        for turn in range(len(order)):
            width = order[(index + turn) % len(order)]
            result = engine.generate(prompt, **options, width=width)
            runs[width].append(_Run(kind, result, engine.rounds))
            progress((index + 1) * len(order) + turn + 1, total)
    return [_summarise(width, runs[width], runs[1]) for width in order]


def _summarise(width: Width, runs: list[_Run], plain: list[_Run]) -> Setting:
    pairs = list(zip(runs, plain, strict=True))
    timed = [pair for pair in pairs if all(run.result.stats.round_lengths for run in pair)]
    if not timed:
        fix = "Raise --max-tokens, or give prompts with longer answers."
        raise DFlashError("prompts", "every answer ended at its first token", fix)
    lengths = [length for run in runs for length in run.result.stats.round_lengths]
    rounds = [time for run in runs for time in run.rounds] or [RoundTime()]
    kinds = dict.fromkeys(run.kind for run, _ in timed)
    return Setting(
        width=width,
        tokens_per_second=_speed([run for run, _ in timed]),
        speedup=_speedup(timed),
        speedup_by_prompt=[_speedup([pair]) for pair in timed],
        speedup_by_kind={k: _speedup([p for p in timed if p[0].kind == k]) for k in kinds},
        tokens_per_round=fmean(lengths),
        acceptance=acceptance_by_position(
            lengths, (max(lengths) if width == "auto" else width) - 1
        ),
        rows_per_round=fmean(time.rows for time in rounds),
        draft_ms=1000 * fmean(time.draft for time in rounds),
        verify_ms=1000 * fmean(time.verify for time in rounds),
        rest_ms=1000 * fmean(time.whole - time.draft - time.verify for time in rounds),
        same_text=sum(run.result.tokens == other.result.tokens for run, other in pairs),
    )


def _speed(runs: list[_Run]) -> float:
    """All tokens over all time."""
    stats = [run.result.stats for run in runs]
    seconds = sum(sum(s.round_lengths) / s.decode_tokens_per_second for s in stats)
    return sum(sum(s.round_lengths) for s in stats) / seconds


def _speedup(pairs: list[tuple[_Run, _Run]]) -> float:
    return _speed([run for run, _ in pairs]) / _speed([plain for _, plain in pairs])
