import json
import re
import shlex
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import dflash_gguf as dg
from dflash_gguf.formats.checkpoint.overrides import Overrides
from dflash_gguf.formats.gguf.weights import Weight
from dflash_gguf.formats.target.file import read_target
from dflash_gguf.runtime.loading.load import load_alone
from dflash_gguf.runtime.measure import answers as answers_module
from dflash_gguf.runtime.measure import probe
from dflash_gguf.runtime.measure import slips as slips_module
from dflash_gguf.runtime.measure.comparison import paired_change
from dflash_gguf.runtime.measure.replay import record
from dflash_gguf.runtime.measure.slips import Variant, slips
from dflash_gguf.runtime.measure.trials import Tally
from dflash_gguf.runtime.options import EngineConfig
from support.commands import assert_one_error, invoke
from support.drafts import FEATURES
from support.gguf_edit import Gguf
from support.sound import open_draft
from support.tokenizer import BOS, FIRST_MERGE, MASK


def live_findings(report):
    return {f.code: f.message for f in report.findings if f.code.startswith("L")}


def edited(draft, path, roles, edit):
    """A copy of `draft` with `edit(values)` for each tensor whose role ends in one of `roles`."""
    file = Gguf.read(draft)
    for role, info in open_draft(draft).tensors.items():
        if role.rpartition(".")[2] in roles:
            file.tensor(info.name, edit(Weight.stored(info).array().reshape(info.shape)), info.type)
    return file.write(path)


@pytest.fixture(scope="module")
def trained(quantised_demo_pair):
    """The demo's pair in Q8_0, and its target's answers and loads, each made once for all tests."""
    target, draft = quantised_demo_pair
    layers = [middle + shift for middle in (8, 22, 28) for shift in (-2, -1, 0, 1)]
    cache = load_alone(read_target(target), EngineConfig(context=512, threads=1), layers)
    recorded, loaded = {}, {}

    def answers(_target, _layers, job, limit):
        key = *job.prompt, limit
        if key not in recorded:
            recorded[key] = record(cache, layers, job, limit)
        return recorded[key]

    def load(file, config, layers, head):
        if (key := tuple(layers)) not in loaded:
            loaded[key] = load_alone(file, config, layers, head)
        return loaded[key]

    return target, draft, answers, load


@pytest.fixture
def probe_trained(trained, monkeypatch):
    """Probes a draft for the demo's target. `families` saves the time of the other slips."""
    target, _, answers, load = trained
    monkeypatch.setattr(answers_module, "load_alone", load)
    monkeypatch.setattr(answers_module, "record", answers)

    def run(draft, *families):
        def some(*arguments):
            return (v for v in slips(*arguments) if v.family in families or not families)

        monkeypatch.setattr(probe, "slips", some)
        return dg.validate_draft(draft, target, probe=True, threads=1)

    return run


def test_the_trained_draft_raises_no_alarm(trained, probe_trained):
    report = probe_trained(trained[1])
    assert (report.ok, live_findings(report)) == (True, {})
    assert report.probe.tokens_per_round > 1.7
    assert report.probe.tokens_per_round == pytest.approx(1 + sum(report.probe.acceptance))


def test_rotated_fc_slices_fail(trained, probe_trained, tmp_path):
    draft = edited(trained[1], tmp_path / "d.gguf", ["fc"], lambda fc: np.roll(fc, len(fc), 1))
    report = probe_trained(draft, "layers")
    # The anchor alone still gives it some guesses, so it does not look dead.
    assert (report.ok, list(live_findings(report))) == (False, ["L003"])
    assert "captured layers 28,8,22" in live_findings(report)["L003"]


def reorder(roles, order):
    def edit(draft, path):
        def move(values):
            return values.reshape(-1, 64, *values.shape[1:])[:, order].reshape(values.shape)

        return edited(draft, path, roles, move)

    return edit


def set_key(*entry):
    return lambda draft, path: Gguf.read(draft).key(*entry).write(path)


def paste_fix(report, folder, monkeypatch):
    """The file that L003's command writes."""
    (fix,) = {finding.fix for finding in report.findings if finding.code == "L003"}
    program, *arguments = shlex.split(fix.split("`")[1])
    monkeypatch.chdir(folder)
    assert (program, invoke(*arguments).exit_code) == ("dflash-gguf", 0)
    return folder / "NEW.gguf"


SPLIT = np.r_[0:64:2, 1:64:2]
WITH_NORMS = ["q", "k", "q_norm", "k_norm"]
SLIPS = {
    "layers 8,22,28": ("layers", set_key(".target_layers", [8, 22, 28], "INT32")),
    "RoPE base 10,000:": ("base", set_key(".rope.freq_base", 1e5)),
    "RoPE on 64 of 64": ("rotary width", set_key(".rope.dimension_count", 32)),
    "permutation undone": ("layout", reorder(["q", "k"], np.argsort(SPLIT))),
    "on interleaved pairs": ("layout", reorder(WITH_NORMS, np.argsort(SPLIT))),
    "halves of Q and K": ("layout", reorder(WITH_NORMS, SPLIT)),
    "embedding scale 1:": ("scale", set_key(".embedding_scale", 24.0)),
    "no guess from the anchor": ("anchor", set_key(".sample_from_anchor", True)),
}


@pytest.mark.parametrize("named", SLIPS)
def test_a_slip_is_named_and_its_fix_restores_the_file(
    named, trained, probe_trained, tmp_path, monkeypatch
):
    family, plant = SLIPS[named]
    if family not in ("layers", "base"):  # The others are glaring.
        monkeypatch.setattr(answers_module, "BATCHES", [answers_module.BATCHES[0][:2]])
    report = probe_trained(plant(trained[1], tmp_path / "my draft.gguf"), family)
    assert named in live_findings(report)["L003"]
    assert (report.ok, report.engines["llama.cpp"]) == (False, "degraded")
    assert paste_fix(report, tmp_path, monkeypatch).read_bytes() == trained[1].read_bytes()


def test_a_slip_that_costs_nothing_is_tried_and_not_blamed(trained, probe_trained, tmp_path):
    # This draft's heads look back, so it guesses as well with later positions in sight.
    draft = set_key(".attention.causal", False)(trained[1], tmp_path / "d.gguf")
    report = probe_trained(draft, "causality")
    assert "every layer causal" in [trial.setting for trial in report.probe.trials]
    assert live_findings(report) == {}
    mended = dg.convert_model(draft, trained[0], tmp_path / "mended.gguf", causal="all")
    assert mended.read_bytes() == trained[1].read_bytes()


def test_two_slips_get_one_command_in_the_files_dialect(
    trained, probe_trained, tmp_path, monkeypatch
):
    sound = dg.convert_model(trained[1], trained[0], tmp_path / "sound.gguf", dialect="ik")
    file = Gguf.read(sound).key(".rope.freq_base", 1e5).key(".dflash.mask_token_id", 16)
    monkeypatch.setattr(slips_module, "_mask_candidates", lambda *_: [6, 0])
    report = probe_trained(file.write(tmp_path / "d.gguf"), "base", "mask")
    assert paste_fix(report, tmp_path, monkeypatch).read_bytes() == sound.read_bytes()


def test_the_likeliest_mask_tokens_come_first(pair):
    target, spec = read_target(pair()[0]), replace(FEATURES["plain"].spec, mask_token_id=0)
    masks = [v.overrides.mask_token_id for v in slips(spec, target) if v.family == "mask"]
    assert (masks[0], sorted(masks)) == (MASK, list(range(BOS, FIRST_MERGE)))


def test_an_undecided_slip_gets_more_prompts(trained, probe_trained, tmp_path, monkeypatch):
    first = answers_module.BATCHES[0]
    draft = SLIPS["layers 8,22,28"][1](trained[1], tmp_path / "d.gguf")
    monkeypatch.setattr(answers_module, "_LATER_TOKENS", answers_module._TOKENS)
    monkeypatch.setattr(answers_module, "BATCHES", [first[:2], first[2:3]])
    # The bar is moved, since how clear two prompts make it depends on this CPU's rounding.
    for bar, named, batches in ((1, True, [0]), (1000, False, [0, 1])):
        monkeypatch.setattr("dflash_gguf.runtime.measure.trials._SIGNIFICANT", bar)
        with mock.patch.object(
            answers_module, "record_batch", wraps=answers_module.record_batch
        ) as spy:
            assert ("L003" in live_findings(probe_trained(draft, "layers"))) == named
        assert [call.args[2] for call in spy.call_args_list] == batches


def test_its_rounds_are_the_engines(trained, probe_trained, monkeypatch):
    prompts = answers_module.BATCHES[0][:2]
    monkeypatch.setattr(answers_module, "BATCHES", [prompts])
    with dg.Engine(*trained[:2], width=4, threads=1) as engine:
        answers = [engine.generate(prompt, max_tokens=answers_module._TOKENS) for prompt in prompts]
    lengths = [length for answer in answers for length in answer.stats.round_lengths]
    # The engine shortens its last blocks, and ggml's kernels round differently at each width.
    expected = pytest.approx(np.mean(lengths), rel=0.1)
    assert probe_trained(trained[1], "control").probe.tokens_per_round == expected


def test_drafts_are_compared_on_the_same_answers(trained, probe_trained, tmp_path, monkeypatch):
    target, draft = trained[:2]
    monkeypatch.setattr(answers_module, "BATCHES", answers_module.BATCHES[:1])
    monkeypatch.setattr(probe, "slips", lambda *a: (v for v in slips(*a) if v.family == "control"))
    same = dg.convert_model(draft, target, tmp_path / "ik.gguf", dialect="ik")
    worse = edited(draft, tmp_path / "worse.gguf", ["down"], np.negative)
    flags = ["--target", target, "--probe", "--threads", 1, "--min-tokens-per-round", 1.7, "--json"]
    with mock.patch.object(answers_module, "record", wraps=answers_module.record) as spy:
        result = invoke("validate", draft, same, worse, *flags)
    report = json.loads(result.stdout)
    assert spy.call_count == report["comparison"]["answers"] == 8
    first, second, third = report["comparison"]["drafts"]
    assert (second["outcome"], third["outcome"]) == ("the same", "loses")
    ratio = third["tokens_per_round"] / first["tokens_per_round"]
    assert third["change"] == pytest.approx(ratio - 1)
    below = ["L005" in [f["code"] for f in each["findings"]] for each in report["drafts"]]
    assert (result.exit_code, below) == (1, [False, False, True])


@pytest.mark.parametrize("answers", [8, 24])
def test_the_interval_holds_the_true_change_95_times_in_100(answers):
    rng, held = np.random.default_rng(0), 0
    for _ in range(2000):
        first = rng.integers(20, 200, answers)
        change, margin = paired_change(first, rng.poisson(first * 1.25))
        held += abs(change + 0.2) <= margin
    assert 0.93 < held / 2000 < 0.965


@pytest.fixture
def briefly(monkeypatch):
    monkeypatch.setattr(answers_module, "_TOKENS", 20)
    monkeypatch.setattr(answers_module, "_LATER_TOKENS", 20)


@pytest.mark.parametrize(
    ("architecture", "case"), [("llama", "dflash2"), ("qwen35", "plain"), ("gemma4", "dspark")]
)
def test_a_random_draft_fails_and_no_slip_is_blamed(architecture, case, pair, briefly):
    target, draft = pair(architecture, case)
    report = dg.validate_draft(draft, target, probe=True, threads=1)
    assert list(live_findings(report)) == ["L001", "L002"]


@pytest.mark.parametrize(("gain", "words"), [(1e5, "reach"), (3e38, "not finite")])
def test_activations_past_f16(gain, words, pair, briefly, tmp_path):
    target, draft = pair()
    loud = edited(draft, tmp_path / "d.gguf", ["down"], lambda values: values * np.float32(gain))
    result = invoke("validate", loud, "--target", target, "--probe", "--threads", 1, "--json")
    messages = {f["code"]: f["message"] for f in json.loads(result.stdout)["findings"]}
    assert result.exit_code == 1
    assert words in messages["L004"]


def test_the_command_shows_it(pair, briefly):
    target, draft = pair()
    arguments = ["validate", draft, "--target", target, "--probe", "--threads", 1]
    result = invoke(*arguments, "--ignore", "L001,L002")
    assert result.exit_code == 0
    for part in ("tokens a round at width 8", "Accepted", "features scrambled", "f16's range"):
        assert part in result.stdout
    assert result.stdout.count("mask token") == result.stdout.count("other mask tokens") == 1
    assert_one_error(invoke(*arguments, "--header-only"), "read the weights")
    assert_one_error(invoke("validate", draft, "--probe"), "--target")


def test_a_small_model_can_be_compared_with_a_draft(pair, briefly):
    target, draft = pair()
    arguments = ["validate", draft, target, "--target", target, "--probe", "--threads", 1]
    assert re.search(r"\+[\d.]+% ± [\d.]+% +gains", invoke(*arguments).stdout)
    assert re.search(r"\| [\d.]+ \(\+[\d.]+% ± ", invoke(*arguments, "--markdown").stdout)
    assert_one_error(invoke(*arguments[:5], "--min-tokens-per-round", 2), "Add --probe")


def test_a_pair_that_cannot_run_is_reported_and_not_probed(pair, tmp_path):
    target, draft = pair()
    broken = Gguf.read(draft).drop("fc.weight").write(tmp_path / "d.gguf")
    with pytest.warns(dg.DFlashWarning, match="probe was left out"):
        report = dg.validate_draft(broken, target, probe=True)
    assert (report.ok, report.probe) == (False, None)


def test_a_context_too_short_for_the_prompts(pair):
    target, draft = pair(context=32)
    with pytest.raises(dg.DFlashError, match="too short"):
        dg.validate_draft(draft, target, probe=True, threads=1)


@pytest.mark.parametrize(
    ("gain", "accepted", "alarms"), [(0, 2, 0), (0.3, 2, 100), (0.3, 1, 0), (0.3, 0, 0)]
)
def test_only_a_real_gain_counts(gain, accepted, alarms):
    better = 0
    for noise in np.random.default_rng(0).normal(gain, 0.4, (100, 160)):
        tally = Tally(Variant("", "", Overrides()))
        tally.add([(value, accepted) for value in noise], [(0.0, 1)] * len(noise), 4)
        better += tally.trial.better
    assert better == alarms
