import itertools
from dataclasses import fields
from functools import partial

import pytest

import dflash_gguf as dg
from dflash_gguf.formats.prompts import TaskPrompt
from dflash_gguf.runtime.core import runner, scheduler
from dflash_gguf.runtime.core.scheduler import RoundTime
from dflash_gguf.runtime.measure.acceptance import acceptance_by_position
from dflash_gguf.runtime.measure.bench import TimedAnswer, benchmark, compare, timed
from dflash_gguf.runtime.measure.bench_results import Comparison, Setting, verdict
from dflash_gguf.runtime.measure.sample_prompts import BUILT_IN
from support.engines import core_of
from support.native import needs_our_kernels


def test_figures_and_turns():
    calls = []

    def clockwork(name, prompt, **_):
        calls.append((prompt, name))
        lengths = [3, 1, 2] if name == 4 else [1] * 6
        speed = {1: 10, "ggml": 8}.get(name) or {"fast": 30}.get(prompt, 10)
        tokens = [7, name if prompt == "slow" else 7]
        result = dg.Result("", tokens, "length", dg.Stats(lengths, 0, speed, 0, 0, 0))
        return TimedAnswer(
            result,
            [RoundTime(draft=0.002, verify=0.005, whole=0.008, rows=len(lengths))],
            1 + 6 / speed,
        )

    contenders = {name: partial(clockwork, name) for name in (1, 4, "ggml")}
    prompts = [TaskPrompt("code", "fast"), TaskPrompt("advice", "slow")]
    (plain, drafted), kernels = compare(contenders, prompts, lambda *_: None, max_tokens=7)
    assert [name for _, name in calls] == [1, 4, "ggml", 1, 4, "ggml", 4, "ggml", 1]
    assert [prompt for prompt, _ in calls[3:]] == ["fast"] * 3 + ["slow"] * 3
    assert kernels == pytest.approx(1.25)
    assert (plain.speedup, plain.same_text, drafted.same_text) == (1, 2, 1)
    # All tokens over all time, where the mean of the speeds would be 20.
    assert (drafted.tokens_per_second, drafted.speedup) == pytest.approx((15, 1.5))
    assert drafted.speedup_by_kind == pytest.approx({"code": 3, "advice": 1})
    assert (drafted.answer_seconds, drafted.answer_speedup) == pytest.approx((1.4, 1.6 / 1.4))
    assert drafted.answer_speedup_by_kind == pytest.approx({"code": 1.6 / 1.2, "advice": 1})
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
    assert verdict([Comparison(None, settings, None, False)], "the draft").endswith(words)


def test_rounds_are_timed_by_part(pair, monkeypatch):
    class Ticks:
        perf_counter = itertools.count().__next__

    for module in (scheduler, runner):
        monkeypatch.setattr(module, "time", Ticks)
    with dg.Engine(*pair(), threads=1) as engine:
        for width in (1, 4):
            run = timed(core_of(engine), width, "Hi", max_tokens=12)
            assert len(run.rounds) == len(run.result.stats.round_lengths)
            assert run.rounds[0] == RoundTime(draft=1, verify=1, whole=5, rows=width)


measured = partial(benchmark, widths=(), raw=False, sampled=False, progress=lambda *_: None)


@needs_our_kernels
def test_without_a_draft_the_lookup_and_the_kernels_are_measured(pair):
    result = measured(pair()[0], None, BUILT_IN[:1], max_tokens=6, thinking=False, threads=1)
    (comparison,) = result.comparisons
    assert [setting.width for setting in comparison.settings] == [1, "auto"]
    assert comparison.kernels_speedup > 0
    assert "the lookup" in result.verdict


@pytest.mark.parametrize(("thinking", "modes"), [(None, [False, True]), (True, [True])])
def test_a_template_that_thinks_is_measured_both_ways(thinking, modes, pair):
    steps = []
    result = measured(
        *pair(),
        BUILT_IN[:2],
        widths=[3],
        max_tokens=6,
        thinking=thinking,
        progress=lambda *step: steps.append(step),
        threads=1,
        kernels="ggml",
        cache_type="f32",
    )
    assert [comparison.thinking for comparison in result.comparisons] == modes
    assert all(s.same_text == 2 for comparison in result.comparisons for s in comparison.settings)
    assert steps == sorted(steps)
    assert steps[-1] == (6 * len(modes),) * 2
