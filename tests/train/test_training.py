"""Whole trainings of a few seconds."""

import json
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import dflash_gguf as dg
from dflash_gguf.formats.checkpoint.draft import open_checkpoint
from dflash_gguf.formats.target.file import read_target
from dflash_gguf.train.checkpoint import as_tensors
from dflash_gguf.train.dataset import Recording, Spans
from dflash_gguf.train.design import context_rows
from dflash_gguf.train.evaluation import accepted_guesses, round_lengths
from dflash_gguf.train.model import DraftNetwork
from dflash_gguf.train.prompts import load_prompts
from dflash_gguf.train.trainer import Trainer
from support import authors, llama_peer
from support.commands import PATIENCE, PROGRAM
from support.drafts import write_checkpoint
from support.targets import Model, Sizes, target_io
from support.training import QUICK, QUICK_FLAGS, some_prompts, write_learnable

PROMPTS = some_prompts(600, words=20)
MINUTES = 0.2
CPU = torch.device("cpu")


def run_of(folder):
    return json.loads((folder / "training/run.json").read_text())


def heed_ctrl_c():
    # A shell's background job ignores it, and so would its children.
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def steps_of(folder):
    return int(load_file(folder / "training/trainer.safetensors")["optimizer.steps"])


def recording_of(folder):
    return Recording.of(sorted(folder.glob("training/shards/0*")))


def untrained_tokens_per_round(target, folder):
    spec = open_checkpoint(folder).spec
    trainer = Trainer(spec, read_target(target), recording_of(folder), None, CPU)
    return trainer.tokens_per_round(trainer.weights(torch.float32))


@pytest.fixture(scope="module")
def trained(target, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "draft"
    return dg.train_draft(target, folder, prompts=PROMPTS, minutes=MINUTES, **QUICK)


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained.checkpoint, tmp_path / "draft")


def test_a_killed_training_goes_on_and_ends_better_than_it_began(target, tmp_path):
    folder = tmp_path / "draft"
    command = [*PROGRAM, "train", "-m", target, "-o", folder, "--json", *map(str, QUICK_FLAGS)]
    kept = {}
    stops = [
        ("shards/000001.safetensors", signal.SIGKILL, -signal.SIGKILL),
        ("shards/000003.safetensors", signal.SIGINT, 130),
        ("trainer.safetensors", signal.SIGKILL, -signal.SIGKILL),
    ]
    for written, stop, status in stops:
        with subprocess.Popen(
            [*command, "--minutes", "0.25"], stderr=subprocess.DEVNULL, preexec_fn=heed_ctrl_c
        ) as process:
            deadline = time.monotonic() + PATIENCE
            while not (folder / "training" / written).exists() and time.monotonic() < deadline:
                time.sleep(0.01)
            process.send_signal(stop)
        assert process.returncode == status
        assert all(path.read_bytes() == data for path, data in kept.items())
        kept = {path: path.read_bytes() for path in folder.glob("training/shards/0*")}
    spent = run_of(folder)["seconds"]

    # A slow machine takes the second budget too.
    for minutes in (spent / 60 + 0.2, 1.2):
        done = subprocess.run(
            [*command, "--minutes", str(minutes)], capture_output=True, text=True, check=True
        )
        assert float(done.stderr.split()[0]) >= round(spent / 60, 1) > 0
        trained = json.loads(done.stdout)["tokens_per_round"]
        if (gain := trained - untrained_tokens_per_round(target, folder)) > 0.2:
            break
    numbers = recording_of(folder).texts["number"]
    assert len(set(numbers)) == len(numbers)
    assert gain > 0.2


def test_the_authors_and_libllama_compute_the_trainers_logits(trained, target, tmp_path):
    found, recording = open_checkpoint(trained.checkpoint), recording_of(trained.checkpoint)
    spec, context = found.spec, context_rows(found.spec)
    draft = DraftNetwork(spec, read_target(target), context, 1, CPU, torch.float32)
    text = recording.texts[0]
    batch = draft.batch(
        Spans(recording, context, 1, spec.block_size).read([(text, text["answer"])])
    )
    assert batch.present.all()
    ours = (draft.hidden(as_tensors(found.weights), batch) @ draft.head.T)[0, 0].numpy()

    block = batch.features[0, :-1].numpy(), np.arange(context), int(batch.anchors), spec.block_size
    theirs = authors.propose(trained.checkpoint, *target_io(target), *block)
    np.testing.assert_allclose(theirs.logits, ours, rtol=0, atol=2e-3)
    gguf = dg.convert_model(trained.checkpoint, target, tmp_path / "draft.gguf", type="f32")
    logits, _ = llama_peer.block_outputs(gguf, target, spec, *block)
    np.testing.assert_allclose(logits[1:], ours, rtol=0, atol=2e-3)


def test_the_engine_has_the_round_lengths_that_training_expects(trained, target, tmp_path):
    found, (_, held_out) = (
        open_checkpoint(trained.checkpoint),
        recording_of(trained.checkpoint).split(),
    )
    spec, prompts = found.spec, load_prompts(PROMPTS)
    draft = DraftNetwork(spec, read_target(target), context_rows(spec), 32, CPU, torch.float32)
    spans, weights = (
        Spans(held_out, context_rows(spec), 32, spec.block_size),
        as_tensors(found.weights),
    )
    gguf = dg.convert_model(trained.checkpoint, target, tmp_path / "draft.gguf", type="f32")
    same = []
    with dg.Engine(target, gguf, width=spec.block_size, threads=1) as engine:
        for text in held_out.texts[:8]:
            expected = round_lengths(accepted_guesses(draft, weights, spans, text))
            result = engine.generate(prompts[text["number"]].prompt, max_tokens=1 + sum(expected))
            same.append(result.stats.round_lengths == expected)
    # The recording's features are rounded, which may tip a guess.
    assert same.count(False) <= len(same) // 4
    assert trained.tokens_per_round > 1.1


@pytest.mark.parametrize("dialect", ["llama.cpp", "ik"])
def test_it_converts_and_validates_without_a_finding(dialect, trained, target, tmp_path):
    gguf = dg.convert_model(trained.checkpoint, target, tmp_path / "draft.gguf", dialect=dialect)
    report = dg.validate_draft(gguf, target, source=trained.checkpoint, engine=dialect)
    assert [finding for finding in report.findings if finding.severity != "info"] == []


def test_a_spent_budget_only_measures_and_a_larger_one_adds(trained, copy, target):
    def train(minutes):
        stages = []
        options = {"prompts": PROMPTS[::-1], "minutes": minutes, "progress": stages.append}
        return dg.train_draft(target, copy, **options, **QUICK), {now.stage for now in stages}

    weights = (copy / "model.safetensors").read_bytes()
    with pytest.warns(dg.DFlashWarning, match="only measured"):
        result, stages = train(MINUTES)
    assert stages == {"measuring"}
    assert (copy / "model.safetensors").read_bytes() == weights
    result, stages = train(result.minutes + MINUTES / 2)
    assert stages == {"recording", "training", "measuring"}
    assert result.recorded_tokens > trained.recorded_tokens
    assert steps_of(copy) > steps_of(trained.checkpoint)


@pytest.mark.parametrize("source", ["checkpoint", "draft"])
def test_tuning_fits_a_draft_to_another_target(source, trained, tmp_path):
    other = write_learnable(tmp_path / "other.gguf", seed=1)
    start = getattr(trained, source)
    with pytest.warns(dg.DFlashWarning) if source == "draft" else torch.no_grad():
        result = dg.train_draft(other, tmp_path / "tuned", start=start, minutes=0.12, **QUICK)
    assert result.tokens_per_round > result.start_tokens_per_round
    assert open_checkpoint(result.checkpoint).spec == open_checkpoint(trained.checkpoint).spec


def test_tuning_keeps_a_drafts_shape_and_never_leaves_it_worse(target, tmp_path, monkeypatch):
    start = write_checkpoint(tmp_path / "start", "sliding_and_full")
    scores = iter([1.5])
    monkeypatch.setattr(Trainer, "tokens_per_round", lambda *_: next(scores, 1.4))
    result = dg.train_draft(target, tmp_path / "tuned", start=start, minutes=0.1, **QUICK)
    before, after = open_checkpoint(start), open_checkpoint(result.checkpoint)
    assert (result.tokens_per_round, after.spec) == (1.5, before.spec)
    for role, weight in before.weights.items():
        np.testing.assert_allclose(after.weights[role].array(), weight.array(), rtol=2**-8)


def test_the_trainers_state_comes_back_whole(trained, target):
    folder = trained.checkpoint
    trainer = Trainer(
        open_checkpoint(folder).spec, read_target(target), recording_of(folder), None, CPU
    )
    trainer.restore(folder / "training/trainer.safetensors")
    assert trainer.encode_state() == (folder / "training/trainer.safetensors").read_bytes()


def test_the_recording_stays_within_its_size_and_out_of_sight(target, tmp_path):
    def stop_after_recording(now):
        if now.stage == "training":
            raise KeyboardInterrupt

    with pytest.warns(dg.DFlashWarning, match="filled --disk"), pytest.raises(KeyboardInterrupt):
        dg.train_draft(target, tmp_path, disk=0.001, progress=stop_after_recording, **QUICK)
    assert dg.train_draft(target, tmp_path, disk=0.001, minutes=0.08, **QUICK).draft.exists()
    size = sum(path.stat().st_size for path in tmp_path.glob("training/shards/*"))
    assert 0.8 < size / (0.001 * 2**30) <= 1
    assert (tmp_path / "training").stat().st_mode & 0o077 == 0
    assert (tmp_path / ".gitignore").read_text() == "/training/\n"


PEAKS = """
import sys
from dataclasses import replace
from pathlib import Path
from dflash_gguf.train import recording
from dflash_gguf.train.budget import Budget
from dflash_gguf.train.dataset import Recording
from dflash_gguf.train.design import design_draft
from dflash_gguf.train.folder import Folder, Run, opened
from dflash_gguf.train.inputs import open_inputs
from dflash_gguf.train.options import TrainingArgs

def peak():
    print(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

target, path, megabytes = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
recording._SHARD_BYTES = 1 << 20
inputs = open_inputs(TrainingArgs(target, path, threads=1, max_tokens=64))
spec = replace(design_draft(inputs.target), head_count=2, kv_head_count=2, ffn_size=64)
with opened(path):
    folder = Folder(path, Run({}, {}))
    recording.record(inputs, spec, folder, Budget(600, megabytes << 20), lambda _: None)
peak()

import torch
from dflash_gguf.train.trainer import Trainer
torch.set_num_threads(1)
data = Recording.of(folder.shards())
trainer = Trainer(spec, inputs.target, data, None, torch.device("cpu"))
# An epoch's reading, without its arithmetic.
for text in data.texts:
    trainer._spans.read(list(trainer._spans.in_order(text)))
trainer.step(1)
peak()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ten_times_the_data_takes_no_more_memory(tmp_path):
    # Wide features and small layers fill the disk soonest.
    target = Model("llama", Sizes(768, 4, 32, heads=1, kv_heads=1, head=32)).write(
        tmp_path / "wide.gguf"
    )

    def peaks(megabytes):
        command = [sys.executable, "-c", PEAKS, target, tmp_path / str(megabytes), str(megabytes)]
        return np.array(
            subprocess.run(command, capture_output=True, check=True).stdout.split(), int
        )

    # In KiB, against 72 MiB more of data.
    assert (peaks(80) - peaks(8) < 20 << 10).all()
