import itertools
from dataclasses import fields

import pytest

import dflash_gguf as dg
from dflash_gguf.runtime import round_times
from dflash_gguf.runtime.acceptance import acceptance_by_position
from dflash_gguf.runtime.bench import benchmark, compare
from dflash_gguf.runtime.bench_results import Comparison, Setting, verdict
from dflash_gguf.runtime.round_times import RoundTime, TimedEngine
from dflash_gguf.runtime.sample_prompts import PROMPTS, spread


class Clockwork:
    """An engine whose answers and speeds are known."""

    def __init__(self):
        self.calls = []

    def generate(self, prompt, *, width, **_):
        self.calls.append((prompt, width))
        lengths = [1] * 6 if width == 1 else [3, 1, 2]
        speed = 10 if width == 1 else {"fast": 30}.get(prompt, 10)
        tokens = [7, width if prompt == "slow" else 7]
        self.rounds = [RoundTime(draft=0.002, verify=0.005, whole=0.008, rows=width)]
        return dg.Result("", tokens, "length", dg.Stats(lengths, 0, speed, 0, 0, 0))


def test_figures_and_turns():
    engine = Clockwork()
    prompts = [("code", "fast"), ("advice", "slow")]
    plain, drafted = compare(engine, prompts, [4], lambda *_: None, max_tokens=7)
    assert [width for _, width in engine.calls[:2]] == [1, 4]
    assert engine.calls[2:] == [("fast", 1), ("fast", 4), ("slow", 4), ("slow", 1)]
    assert (plain.speedup, plain.same_text, drafted.same_text) == (1, 2, 1)
    # All tokens over all time, where the mean of the speeds would be 20.
    assert (drafted.tokens_per_second, drafted.speedup) == pytest.approx((15, 1.5))
    assert drafted.speedup_by_kind == pytest.approx({"code": 3, "advice": 1})
    assert (drafted.tokens_per_round, drafted.acceptance) == (2, [2 / 3, 1 / 3, 0])
    assert (drafted.draft_ms, drafted.verify_ms, drafted.rest_ms) == pytest.approx((2, 5, 1))


def test_acceptance_of_no_rounds():
    assert acceptance_by_position([], 2) == [0, 0]


def setting(width, speedup, by_prompt=None):
    known = {"width": width, "speedup": speedup, "speedup_by_prompt": by_prompt or [speedup]}
    return Setting(**{field.name: known.get(field.name) for field in fields(Setting)})


@pytest.mark.parametrize(
    ("drafted", "words"),
    [
        ([("auto", 1.5), (4, 1.52)], "pays: 1.50 times plain speed at --width auto."),
        ([(8, 0.7), (2, 0.9)], "slows decoding down: 0.70 times plain speed at --width 8."),
        ([("auto", 1.02), (2, 1.2)], "--width 2 did better, at 1.20."),
        ([(2, 1.3, [1, 1, 3])], "no clear difference: 1.30 times plain speed at --width 2."),
    ],
)
def test_verdict(drafted, words):
    settings = [setting(1, 1), *itertools.starmap(setting, drafted)]
    assert verdict([Comparison(None, settings)]).endswith(words)


def test_rounds_are_timed_by_part(pair, monkeypatch):
    class Ticks:
        perf_counter = itertools.count().__next__

    monkeypatch.setattr(round_times, "time", Ticks)
    with TimedEngine(*pair(), threads=1) as engine:
        for width, drafting in ((1, 0), (4, 1)):
            result = engine.generate("Hi", width=width, max_tokens=12)
            assert len(engine.rounds) == len(result.stats.round_lengths) - 1
            first = engine.rounds[0]
            assert (first.rows, first.draft, first.whole) == (width, drafting, 1 + 2 * drafting)


@pytest.mark.parametrize(("thinking", "modes"), [(None, [False, True]), (True, [True])])
def test_a_template_that_thinks_is_measured_both_ways(thinking, modes, pair):
    steps = []
    result = benchmark(
        *pair(),
        spread(2),
        widths=[3],
        max_tokens=6,
        thinking=thinking,
        progress=lambda *step: steps.append(step),
        threads=1,
    )
    assert [comparison.thinking for comparison in result.comparisons] == modes
    assert all(s.same_text == 2 for comparison in result.comparisons for s in comparison.settings)
    assert steps == sorted(steps)
    assert steps[-1] == (6 * len(modes),) * 2


def test_a_spread_takes_each_kind_in_turn():
    assert [kind for kind, _ in spread(7)] == [*PROMPTS, "code"]
    assert len(set(spread(99))) == 24
