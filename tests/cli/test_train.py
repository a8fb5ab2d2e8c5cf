"""What `train` prints, and what it refuses before any long work."""

import json
import re
import shlex
import shutil
from collections import namedtuple

import pytest
from filelock import FileLock

import dflash_gguf as dg
from support.checkpoints import edit_json
from support.commands import assert_one_error, invoke
from support.drafts import write_checkpoint
from support.gguf_edit import Gguf
from support.targets import write_target
from support.training import QUICK_FLAGS, some_prompts, write_learnable, write_prompts

PROMPTS = some_prompts(60)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_learnable(tmp_path_factory.mktemp("learnable") / "the target.gguf")


@pytest.fixture(scope="module")
def trained(target, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "my draft"
    return folder, train(target, folder)


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "copy")


def train(target, output, *flags, minutes=0.1):
    return invoke("train", "-m", target, "-o", output, "--minutes", minutes, *QUICK_FLAGS, *flags)


def assert_refused(target, tmp_path, cause, *flags, minutes=60):
    assert_one_error(train(target, tmp_path / "out", *flags, minutes=minutes), cause)
    assert not (tmp_path / "out").exists()


def test_it_shows_progress_a_verdict_and_a_command_that_runs(trained):
    _, result = trained
    for part in ("minutes, recording: ", "minutes, training: ", "tokens a round on held-out"):
        assert part in result.stderr
    assert "The lookup alone gives" in result.stdout
    timed = int(re.search(r"on (\d+) held-out prompts", result.stdout)[1])
    assert ("only a rough figure" in result.stdout) == (timed < 8)
    assert "The draft pays." in result.stdout or "does not clearly pay yet" in result.stdout
    _, *command = shlex.split(result.stdout.splitlines()[-1])
    assert invoke(*command, "--max-tokens", 4, "--threads", 1).exit_code == 0


def test_its_json_is_the_librarys_result(target, copy):
    printed = json.loads(train(target, copy, "--json").stdout)
    assert set(printed) == set(dg.TrainingResult.__annotations__)
    assert printed["prompts"] >= 3


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "cut', "line 61: it is not valid JSON"),
        ('{"question": "Why?"}', "line 61: it has no prompt"),
        ('{"messages": [{"content": "Why?"}]}', "line 61: expected a dict whose role"),
        (json.dumps({"prompt": "?!" * 2000}), "line 61: its 4000 tokens"),
    ],
    ids=["JSON", "key", "role", "length"],
)
def test_a_bad_line(line, cause, target, tmp_path):
    path = write_prompts(tmp_path / "prompts.jsonl", PROMPTS)
    path.write_text(path.read_text() + line)
    assert_refused(target, tmp_path, cause, "--prompts", path)


def test_too_few_prompts(target, tmp_path):
    path = write_prompts(tmp_path / "few.jsonl", PROMPTS[:10])
    assert_refused(target, tmp_path, "few.jsonl: it has 10 different prompts", "--prompts", path)


def test_too_little_time(target, tmp_path, monkeypatch):
    monkeypatch.setattr("dflash_gguf.train.budget.LEAST_TOKENS", 10**9)
    assert_refused(target, tmp_path, "would record only about", minutes=1)


def test_too_little_disk(target, tmp_path, monkeypatch):
    free = namedtuple("Usage", "free")(200 << 20)
    monkeypatch.setattr("shutil.disk_usage", lambda _: free)
    assert_refused(target, tmp_path, "200.0 MiB is free")


def test_too_little_memory(target, tmp_path, monkeypatch):
    monkeypatch.setattr("dflash_gguf.train.budget.free_memory", lambda: 1 << 20)
    assert_refused(target, tmp_path, "of memory, and 1.0 MiB is free")


def test_too_little_context(target, tmp_path):
    assert_refused(target, tmp_path, "context: it is 100", "--context", 100)


def test_the_command_for_a_base_model_is_raw(target, tmp_path):
    file = Gguf.read(target)
    del file.entries["tokenizer.chat_template"]
    printed = train(file.write(tmp_path / "base.gguf"), tmp_path / "out").stdout
    _, *command = shlex.split(printed.splitlines()[-1])
    assert invoke(*command, "--max-tokens", 4, "--threads", 1).exit_code == 0


@pytest.mark.parametrize("minutes", ["0", "-5", "nan", "inf"])
def test_a_senseless_budget(minutes, target, tmp_path):
    assert_refused(target, tmp_path, "minutes: it is", minutes=minutes)


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("dflash2", "training does not implement DFlash2"),
        ("sinks", "training does not implement attention sinks"),
        ("own_head", "the draft's head is its own"),
    ],
)
def test_a_draft_that_cannot_be_tuned(case, cause, target, tmp_path):
    assert_refused(target, tmp_path, cause, "--from", write_checkpoint(tmp_path / "start", case))


def test_a_draft_for_another_target(tmp_path):
    wide, start = write_target(tmp_path / "wide.gguf", hidden=128), write_checkpoint(tmp_path / "d")
    assert_refused(wide, tmp_path, "it does not match the draft", "--from", start)


def test_without_torch(target, tmp_path, monkeypatch):
    monkeypatch.setattr("dflash_gguf.train.training.find_spec", lambda _: None)
    assert_refused(target, tmp_path, "dflash-gguf[torch]")


def test_a_folder_of_other_files_is_left_alone(target, tmp_path):
    folder = write_checkpoint(tmp_path / "published")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert_one_error(train(target, folder, "--from", folder), "files that this command did not")
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_what_a_link_in_the_folder_leads_to_is_left_alone(target, tmp_path):
    elsewhere = write_checkpoint(tmp_path / "elsewhere")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/training").symlink_to(elsewhere)
    assert_one_error(train(target, tmp_path / "out"), "files that this command did not")
    assert len(list(elsewhere.iterdir())) == 2


def test_a_smaller_budget_leaves_an_interrupted_training_as_it_is(target, copy):
    edit_json(copy / "training/run.json", budget=6000.0, finished_budget=0.0)
    before = (copy / "training/run.json").read_bytes()
    assert "only measured" in train(target, copy, minutes=0.02).stderr
    assert (copy / "training/run.json").read_bytes() == before


def test_a_folder_goes_on_only_with_its_own_inputs(target, copy, tmp_path):
    prompts = write_prompts(tmp_path / "prompts.jsonl", PROMPTS)
    other = write_learnable(tmp_path / "other.gguf", seed=1)
    assert_one_error(train(other, copy), "began with another --target")
    assert_one_error(train(target, copy, "--prompts", prompts), "began with another --prompts")
    assert_one_error(train(target, copy, "--from", copy), "began with another --from")
    assert_one_error(train(target, copy, "--no-thinking"), "began with another --thinking")
    assert train(shutil.copy(target, tmp_path / "moved.gguf"), copy).exit_code == 0


def test_two_trainings_cannot_share_a_folder(target, copy):
    with FileLock(copy / "training/.lock"):
        assert_one_error(train(target, copy), "another training is using it")


@pytest.mark.parametrize("name", ["shards/000001.safetensors", "trainer.safetensors"])
def test_a_damaged_file_is_named_and_can_be_done_without(name, target, copy):
    path = copy / "training" / name
    path.write_bytes(path.read_bytes()[:-100])
    # As if it had been stopped in the last moment of its training.
    edit_json(copy / "training/run.json", finished_budget=0.0)
    result = train(target, copy)
    assert result.exit_code == 2
    assert result.stderr.splitlines()[-1].startswith(f"error: {path}: ")
    path.unlink()
    assert train(target, copy).exit_code == 0
