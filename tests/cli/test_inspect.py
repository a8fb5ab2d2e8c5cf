import json
import re

import pytest
from click.testing import CliRunner

from dflash_gguf.cli.main import main
from dflash_gguf.formats.draft.dialects import DIALECTS
from dflash_gguf.formats.target.kernels import TESTED
from support.commands import invoke
from support.defects import Defect
from support.gguf_edit import Gguf
from support.speakers import real_template, write_speaker
from support.targets import ARCHITECTURES
from support.tokenizer import CHAT_TEMPLATE


def inspect(tmp_path, *flags, **draft):
    path, _ = Defect("", "", **draft).write(tmp_path)
    return CliRunner().invoke(main, ["inspect", str(path), *flags], catch_exceptions=False)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_json_is_the_same_in_every_dialect(dialect, tmp_path):
    shown = json.loads(inspect(tmp_path, "--json", spec="dflash2", dialect=dialect).stdout)
    expected = {
        "dialect": dialect,
        "variant": "dflash2",
        "block_size": 8,
        "mask_token_id": 259,
        "target_layer_ids": [0, 2],
        "rope_theta": 1000,
    }
    assert {key: shown[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("spec", "line"),
    [
        ("sliding_and_full", "layers 1 x window 6, causal; 1 x full, bidirectional"),
        ("dspark_rnn", "markov rank 32, kind rnn, confidence none"),
        ("softcap", "softcap 5"),
        ("yarn", "factor 8, yarn original context 256"),
    ],
)
def test_table_shows_what_is_unusual(spec, line, tmp_path):
    table = " ".join(inspect(tmp_path, spec=spec).stdout.split())
    assert line in table
    assert "laguna" not in table


def test_faults_and_names_are_shown_as_text(tmp_path):
    result = inspect(tmp_path, draft=lambda g: g.key("general.name", "\x1b[2J").drop("fc.weight"))
    assert result.exit_code == 0
    assert r"\x1b[2J" in result.stdout
    assert "faults" in result.stdout


def test_draft_without_sizes_is_refused(tmp_path):
    result = inspect(tmp_path, draft=lambda g: g.drop(".embedding_length"))
    assert result.exit_code == 2
    assert "embedding_length is missing" in result.stderr


def test_a_target_shows_its_types_kernels_and_drafts(files, tmp_path):
    path = Gguf.read(files[0]).key("general.name", "Qwen3 4B").write(tmp_path / "t.gguf")
    table = " ".join(invoke("inspect", path).stdout.split())
    for part in ("F32", "our kernels yes", "exact text yes", "draft z-lab/Qwen3-4B-DFlash-b16"):
        assert part in table
    assert "draft Qwen/Qwen3-0.6B small model for Qwen3-4B, from vLLM" in table


@pytest.mark.parametrize(
    ("name", "file", "made_for"),
    [
        ("Qwen3.5 4B", "t.gguf", {"Qwen3.5-4B"}),
        ("Hf", "Meta-Llama-3.1-8B-Instruct-Q4_K_M.gguf", {"Llama-3.1-8B-Instruct"}),
        ("gpt-oss-120b", "t.gguf", {"gpt-oss-120b"}),
        ("Qwen3 14B", "Qwen3-14B-Q8_0.gguf", set()),
    ],
)
def test_drafts_are_known_by_the_targets_name(name, file, made_for, files, tmp_path):
    path = Gguf.read(files[0]).key("general.name", name).write(tmp_path / file)
    known = json.loads(invoke("inspect", path, "--json").stdout)["known_drafts"]
    assert {draft["made_for"] for draft in known} == made_for


@pytest.mark.parametrize(
    ("key", "part"),
    [
        (".attention.kv_lora_rank", "latent attention (MLA)"),
        (".attention.max_alibi_bias", "ALiBi attention"),
        (".attention.key_length", "attention heads of 12"),
    ],
)
def test_what_ggml_runs_is_named_and_is_not_exact(key, part, files, tmp_path):
    path = Gguf.read(files[0]).key(key, 12).write(tmp_path / "t.gguf")
    shown = json.loads(invoke("inspect", path, "--json").stdout)
    assert (shown["left_to_ggml"], shown["exact"]) == ([part], False)


def test_exactness_is_claimed_only_for_the_architectures_that_are_tested():
    assert set(ARCHITECTURES) == TESTED


@pytest.mark.parametrize(
    ("template", "calls"),
    [
        (CHAT_TEMPLATE, "JSON in <tool_call>; we list the tools"),
        (
            "{{ tools | tojson if tools }}" + CHAT_TEMPLATE,
            "JSON in <tool_call>; the template lists the tools",
        ),
        ("qwen3", "the template's own syntax; the template lists the tools"),
        ("{% if %}", "unknown: its chat template failed"),
    ],
    ids=["none", "lists", "own", "broken"],
)
def test_it_says_how_calls_are_made(template, calls, tmp_path):
    source = real_template(template) if template == "qwen3" else template
    path = write_speaker(tmp_path / "t.gguf", source, ["Hi"])
    assert json.loads(invoke("inspect", path, "--json").stdout)["tool_calls"].startswith(calls)
    assert re.search(r"^tool calls +" + calls[:20], invoke("inspect", path).stdout, re.M)
