"""What a release offered still works, and what it wrote still opens.

Release 8376843 wrote `surface.txt` and the drafts of format version 1. Release 066a919 wrote
`surface-066a919.txt`, which holds what was new in it, and the draft of format version 2.
`files/prompt-cache` is a prompt cache of format version 1, and `files/trained` a training's folder.
`files/answers.jsonl` is what `batch` had written of two prompts.
Add to them, and never change them.
"""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file

import dflash_gguf as dg
from dflash_gguf.convert.cached import CachedFile
from release.surface import pinned, surface
from support.checkpoints import edit_json
from support.commands import invoke
from support.gguf_edit import Gguf
from support.prompt_cache import answer

HERE = Path(__file__).parent
TARGET = HERE / "files" / "target.gguf"
EXPECTED = json.loads((HERE / "files" / "expected.json").read_text())


def test_nothing_public_has_gone():
    assert pinned() - surface() == set()


@pytest.mark.parametrize("name", EXPECTED["drafts"])
def test_a_released_draft_means_and_computes_the_same(name):
    draft, expected = HERE / "files" / name, EXPECTED["drafts"][name]
    assert (
        json.loads(invoke("inspect", draft, "--json").stdout).items() >= expected["inspect"].items()
    )
    assert dg.validate_draft(draft, TARGET, engine="dflash-gguf", strict=True).ok
    with dg.Drafter(draft, TARGET, threads=1) as drafter:
        drafter.append(np.sin(np.arange(12 * 128)).reshape(12, 128), range(12))
        np.testing.assert_allclose(drafter.logits(30)[0].max(), expected["first_logit"], rtol=0.02)
    with dg.Engine(TARGET, draft, threads=1) as engine:
        assert engine.generate("Hello", max_tokens=8).tokens == EXPECTED["tokens"]


def test_a_released_cache_entry_is_due_to_be_made_again():
    assert not CachedFile(HERE / "files" / "plain-llama.cpp.gguf", HERE / "gone", TARGET).is_sound()


def test_a_draft_of_format_version_2_still_reads_its_layer_after_the_final_norm():
    draft = HERE / "files" / "after_final_norm-llama.cpp.gguf"
    assert Gguf.read(draft).entries["dflash_gguf.format_version"].value == 2
    with dg.Drafter(draft, TARGET, threads=1) as drafter:
        # The target has four layers, and the next id stands for its final norm.
        assert drafter.target_layer_ids == (0, 4)


def test_a_prompt_cache_of_format_version_1_is_read_whole(tmp_path):
    files, prompt = (TARGET, HERE / "files" / "plain-llama.cpp.gguf"), [*range(30, 100), 65]
    options = {"threads": 1, "kernels": "generic"}
    folder = shutil.copytree(HERE / "files" / "prompt-cache", tmp_path / "cache")
    # The probe's last bits depend on the CPU, so these files were written without it.
    with mock.patch("dflash_gguf.runtime.loading.prompt_cache._probe", return_value=b""):
        engine = dg.Engine(*files, prompt_cache=folder, **options)
    with engine, dg.Engine(*files, **options) as cold:
        (result, logits), (_, truth) = answer(engine, prompt, 1), answer(cold, prompt, 1)
    assert result.stats.cached_tokens == 70
    np.testing.assert_allclose(logits, truth, atol=0.05)


def test_a_training_of_format_version_1_goes_on_with_all_that_it_had(tmp_path):
    folder = shutil.copytree(HERE / "files" / "trained", tmp_path / "trained")
    run, state = folder / "training/run.json", folder / "training/trainer.safetensors"
    before = {name: values.copy() for name, values in load_file(state).items()}
    # As if it had been stopped in the last moment of its training.
    edit_json(run, finished_budget=0.0)
    result = dg.train_draft(TARGET, folder, minutes=0.08, threads=1)
    after = load_file(state)
    assert result.recorded_tokens == 152
    assert after["optimizer.steps"] == before["optimizer.steps"] + 1
    for name in (name for name in before if name.startswith("weight.")):
        np.testing.assert_allclose(after[name], before[name], atol=0.002)


def test_the_answers_of_an_earlier_batch_are_added_to(tmp_path):
    earlier = HERE / "files" / "answers.jsonl"
    answers, prompts = shutil.copy(earlier, tmp_path / "answers.jsonl"), tmp_path / "prompts.jsonl"
    prompts.write_text('{"id": 7, "prompt": "Hello"}\n{"prompt": "Goodbye"}\n')
    flags = ["--max-tokens", 4, "--temperature", 0.5, "--seed", 1, "--stop", "?", "--threads", 1]
    assert invoke("batch", prompts, "-m", TARGET, "-o", answers, *flags).exit_code == 0
    first, second = answers.read_text().splitlines(keepends=True)
    assert (first, json.loads(second)["prompt"]) == (earlier.read_text(), "Goodbye")
