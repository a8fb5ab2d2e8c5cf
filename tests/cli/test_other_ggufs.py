"""Every command calls a file what it is, and its advice leads somewhere."""

import json
import re
import shlex

import pytest

import dflash_gguf as dg
from support.checkpoints import edit_config, refused
from support.commands import assert_one_error, invoke
from support.drafts import write_checkpoint
from support.hub import serve_hub
from support.other_ggufs import OTHERS

LINES = [
    *(
        f"{command} {models}"
        for command in ("run --raw Hi", "chat", "serve --port 0", "bench")
        for models in ("-m {other}", "-m {target} -md {other}", "-m {other} -md {target}")
    ),
    "validate {other}",
    "validate {other} -m {target}",
    "validate {other} -m {target} --header-only",
    "validate {draft} -m {other}",
    "convert {other}",
    "convert {other} -m {target}",
    "convert {draft} -m {other}",
]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def repos(tmp_path, monkeypatch):
    with serve_hub({}, tmp_path / "hub", monkeypatch) as hub:
        yield hub


@pytest.mark.parametrize("kind", OTHERS)
def test_every_command_names_it_in_either_role(kind, files, tmp_path):
    role, called, make = OTHERS[kind]
    (target, draft), other = files, make(files[0]).write(tmp_path / "other.gguf")
    for line in LINES:
        result = invoke(*line.format(other=other, target=target, draft=draft).split(), input="Hi")
        assert_one_error(result, f"other.gguf: this is {called}")
        assert not re.search("Download|damaged|swapped", result.stderr)
    for pair in ([other], [target, other], [other, draft]):
        with refused(called):
            dg.Engine(*pair)
    assert json.loads(invoke("inspect", other, "--json").stdout)["role"] == role
    assert called in " ".join(invoke("inspect", other).stdout.split())


@pytest.mark.parametrize("name", ["LlamaForCausalLMEagle3", "DominoDraftModel"])
def test_nobody_is_sent_to_convert_with_a_draft_that_it_refuses(name, files, tmp_path):
    config = {"architectures": [name], "model_type": "llama"}
    (folder := tmp_path / "head").mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    refusal = invoke("convert", folder, "-m", files[0]).stderr
    assert re.search("EAGLE|Domino", refusal)
    for line in (
        ["inspect", folder],
        ["validate", folder],
        ["validate", folder, "-m", files[0]],
        ["run", "-m", folder, "Hi"],
        ["run", "-m", files[0], "-md", folder, "Hi"],
    ):
        assert invoke(*line).stderr == refusal
    with refused("EAGLE|Domino"):
        dg.Engine(files[0], folder)


def test_nobody_is_sent_to_convert_with_a_target_that_it_refuses(tmp_path):
    (folder := tmp_path / "gemma").mkdir()
    (folder / "config.json").write_text('{"architectures": ["Gemma3ForCausalLM"]}')
    assert_one_error(invoke("run", "-m", folder, "Hi"), "convert_hf_to_gguf.py")
    assert "convert_hf_to_gguf.py" in invoke("inspect", folder).stdout
    with refused(r"convert_hf_to_gguf\.py"):
        dg.Engine(folder)


@pytest.mark.parametrize("name", ["my draft", "my draft/model.safetensors", "owner/draft:Q8_0"])
@pytest.mark.parametrize("command", ["inspect", "validate"])
def test_the_advice_for_a_drafts_checkpoint_works(command, name, repos, files):
    folder = write_checkpoint("my draft")
    repos.repos["owner/draft"] = {file.name: file.read_bytes() for file in folder.iterdir()}
    advice = re.search("`dflash-gguf (.*)`", invoke(command, name).stderr)[1]
    invoke(*shlex.split(advice.replace("TARGET", str(files[0]))), "-o", "made.gguf")
    assert invoke(command, "made.gguf").exit_code == 0


def test_a_refusal_that_no_flag_lifts_does_not_point_to_convert(files):
    edit_config(write_checkpoint("draft"), quantization_config={"quant_method": "fp8"})
    result = invoke("run", "-m", files[0], "-md", "draft", "Hi")
    assert_one_error(result, "pre-quantised")
    assert "dflash-gguf convert" not in result.stderr
