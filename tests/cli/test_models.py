"""`--target` and `--draft` take checkpoints and the hub's names."""

import errno
import json
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

import dflash_gguf as dg
from dflash_gguf.convert.conversion import write_files
from dflash_gguf.formats.hub.resolve import resolve_checkpoint
from dflash_gguf.validate import known_drafts
from dflash_gguf.validate.known_drafts import GENERAL
from support.causal_lms import write_causal_lm
from support.commands import assert_one_error, invoke
from support.drafts import write_checkpoint
from support.gguf_edit import Gguf
from support.hub import serve_hub
from support.targets import write_target


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    write_causal_lm(folder / "large")
    write_causal_lm(folder / "small", num_hidden_layers=1)
    write_checkpoint(folder / "draft")
    return folder


@pytest.fixture(autouse=True)
def hub(checkpoints, files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    repos = {
        f"owner/{folder.name}": {file.name: file.read_bytes() for file in folder.iterdir()}
        for folder in checkpoints.iterdir()
    }
    target, draft = (file.read_bytes() for file in files)
    repos["owner/ggufs"] = {"M-Q4_K_M.gguf": target, "dflash-M-Q8_0.gguf": draft}
    repos["owner/ggufs"]["config.json"] = b'{"model_type": "llama"}'
    repos["owner/SmolLM2-1.7B"] = repos["owner/large"] | {"M-BF16.gguf": b"", "M-F16.gguf": b""}
    repos[GENERAL.id] = repos["owner/small"]
    repos["z-lab/Qwen3-4B-DFlash-b16"] = repos["owner/draft"]
    with serve_hub(repos, tmp_path / "hub", monkeypatch) as server:
        yield server


def run(target, draft):
    """The answer's tokens, and how many files were converted for it."""
    flags = ["--threads", 1, "--width", 4, "--max-tokens", 8, "--json"]
    result = invoke("run", "-m", target, "-md", draft, *flags, "Hi")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)["tokens"], result.stderr.count("Converting ")


@pytest.mark.parametrize("draft", ["owner/small", "owner/draft"])
def test_two_ids_are_converted_once_and_then_ask_nothing_of_the_hub(draft, hub, checkpoints):
    with dg.Engine(dg.convert_model(checkpoints / "large"), threads=1) as engine:
        truth = engine.generate("Hi", max_tokens=8).tokens
    assert run("owner/large", draft) == (truth, 2)
    hub.requests.clear()
    assert (run("owner/large", draft), hub.requests) == ((truth, 0), [])


@pytest.mark.parametrize(
    "names",
    [
        ("owner/large", "owner/draft"),
        ("owner/large:f16", "owner/small"),
        ("owner/SmolLM2-1.7B", "auto"),
        ("owner/ggufs:Q4_K_M", "owner/ggufs"),
    ],
)
def test_the_library_takes_the_same_names_and_shares_their_cache(names, capfd):
    with dg.Engine(*names, threads=1, width=4) as engine:
        result = engine.generate("Hi", max_tokens=8)
    assert result.stats.accepted_guesses + result.stats.rejected_guesses
    assert not "".join(capfd.readouterr())
    assert run(*names) == (result.tokens, 0)


def test_the_halves_of_an_engine_take_checkpoints(checkpoints):
    with (
        dg.Drafter(checkpoints / "draft", "owner/large", threads=1) as drafter,
        dg.Target("owner/large", capture=drafter.target_layer_ids, threads=1) as target,
    ):
        drafter.append(target.feed([1, 2, 3])[0], range(3))
        assert len(drafter.propose(4)) == drafter.block_size - 1


@pytest.mark.parametrize("name", ["owner/large", "owner/ggufs:Q4_K_M"])
def test_a_model_card_names_a_target_as_the_hub_does(name):
    card = invoke("validate", "owner/draft", "-m", f"hf.co/{name}", "--markdown").stdout
    assert f"against `{name}`" in card
    assert f"dflash-gguf run --target {name} --draft draft-q8_0.gguf" in card


def test_a_tag_picks_a_gguf_with_or_without_a_network(hub, expected):
    truth = expected("Hi", max_tokens=8).tokens
    assert run("owner/ggufs:Q4_K_M", "owner/ggufs") == (truth, 0)
    hub.unplug()
    assert run("owner/ggufs:Q4_K_M", "owner/ggufs") == (truth, 0)


def test_on_a_checkpoint_a_tag_is_the_type_to_convert_to(tmp_path):
    run("owner/large:Q4_0", "owner/small")
    made = {path.name for path in tmp_path.glob("cache/dflash-gguf/models/*/*.gguf")}
    assert made == {"large-q4_0.gguf", "small-q4_k_m.gguf"}
    assert_one_error(invoke("run", "-m", "owner/large:IQ1_S", "Hi"), "Choose a tag from")


@pytest.mark.parametrize(
    ("name", "large", "chosen"),
    [
        ("Qwen3 4B", True, "z-lab/Qwen3-4B-DFlash-b16"),
        ("SmolLM2 1.7B", False, GENERAL.id),
        ("Unheard of", True, GENERAL.id),
        ("Unheard of", False, None),
    ],
)
def test_auto_takes_the_draft_that_inspect_advises(name, large, chosen, hub, files, monkeypatch):
    if large:
        monkeypatch.setattr(known_drafts, "LARGE_BYTES", 1)
    target = Gguf.read(files[0]).key("general.name", name).write(Path("target.gguf"))
    advice = json.loads(invoke("inspect", target, "--json").stdout)["auto_draft"]
    assert (advice and advice["id"]) == chosen
    assert f"--draft auto {chosen or 'none'}" in " ".join(invoke("inspect", target).stdout.split())
    flags = "run", "-m", target, "--threads", 1, "--max-tokens", 8, "Hi"
    truth = invoke(*flags).stdout
    assert (invoke(*flags, "-md", "none").stdout, hub.requests) == (truth, [])
    first, second = (invoke(*flags, "-md", "auto") for _ in range(2))
    assert first.stdout == second.stdout == truth
    assert (chosen or "No draft is known") in first.stderr.split("\n")[0]
    assert ["Downloading it" in done.stderr for done in (first, second)] == [bool(chosen), False]
    assert bool(hub.requests) == bool(chosen)


def test_auto_goes_on_past_a_draft_that_does_not_fit(monkeypatch):
    monkeypatch.setattr(known_drafts, "LARGE_BYTES", 1)
    pruned = Gguf.read(write_target(Path("pruned.gguf"), hidden=32)).key("general.name", "Qwen3 8B")
    monkeypatch.setattr(
        known_drafts, "KNOWN", [replace(GENERAL, made_for="Qwen3-8B", id="owner/draft")]
    )
    done = invoke("run", "-m", pruned.write(Path("t.gguf")), "-md", "auto", "--max-tokens", 4, "Hi")
    assert done.exit_code == 0
    assert re.search(f"is owner/draft.*cannot be used.*is {GENERAL.id}", done.stderr, re.S)


def test_validate_needs_a_draft(files):
    assert_one_error(invoke("validate", "none", "-m", files[0]), "no draft to check")


def test_a_changed_folder_or_a_damaged_copy_is_converted_again(checkpoints, files, tmp_path):
    shutil.copytree(checkpoints / "draft", "mine")
    assert [run(files[0], name)[1] for name in ("mine", "./mine/")] == [1, 0]
    write_checkpoint("mine", seed=1)
    assert run(files[0], "mine")[1] == 1
    (copy,) = tmp_path.glob("cache/dflash-gguf/models/*/*.gguf")
    os.truncate(copy, 100)
    assert [run(files[0], "mine")[1] for _ in range(2)] == [1, 0]


def test_a_checkpoint_saved_during_its_conversion_is_converted_again(checkpoints, files):
    shutil.copytree(checkpoints / "draft", "mine")

    def write_then_save(*arguments, **options):
        yield from write_files(*arguments, **options)
        write_checkpoint("mine", seed=1)

    with mock.patch("dflash_gguf.convert.cached.write_files", write_then_save):
        run(files[0], "mine")
    assert [run(files[0], "mine")[1] for _ in range(2)] == [1, 0]


def test_the_cache_works_without_locks(checkpoints, files):
    with mock.patch("fcntl.flock", side_effect=OSError(errno.ENOLCK, "No locks available")):
        assert [run(files[0], checkpoints / "draft")[1] for _ in range(2)] == [1, 0]


def test_a_checkpoint_serves_where_none_of_its_ggufs_has_the_tag():
    assert run("owner/SmolLM2-1.7B", "owner/small")[1] == 2
    assert_one_error(invoke("run", "-m", "owner/ggufs:Q4_0", "Hi"), "has no Q4_0 file")


@pytest.mark.parametrize("draft", [["owner/draft"], ["-md", "owner/draft"]])
def test_validate_takes_the_same_names(draft):
    result = invoke("validate", "-m", "owner/large", *draft, "--json")
    assert json.loads(result.stdout)["engines"]["dflash-gguf"] == "ok"


@pytest.mark.parametrize("source", ["hf.co/owner/draft", "owner/ggufs"])
def test_convert_takes_the_same_names(source):
    result = invoke("convert", source, "-m", "owner/ggufs", "-o", "draft.gguf")
    assert re.search(r"llama-server -m \S+/M-Q4_K_M\.gguf -md draft\.gguf", result.stdout)


def test_inspect_knows_a_checkpoints_drafts_without_its_weights(hub):
    assert "SmolLM2-135M-Instruct" in invoke("inspect", "owner/SmolLM2-1.7B").stdout
    assert_one_error(invoke("inspect", "owner/draft"), "a draft's checkpoint")
    assert not any("safetensors" in request for request in hub.requests)


def test_a_fix_that_takes_a_flag_of_convert_names_that_command(checkpoints, files):
    config = shutil.copytree(checkpoints / "draft", Path("mine")) / "config.json"
    config.write_text(config.read_text().replace("mask_token_id", "_comment"))
    error = invoke("run", "-m", files[0], "-md", "mine", "Hi").stderr.splitlines()[-1]
    assert re.search(r"`dflash-gguf convert mine --target \S+` first\..*--mask-token-id", error)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run -m owner/draft Hi", "cannot run without a target"),
        ("run -m owner/draft -md owner/large Hi", "swapped"),
        ("run -m owner/unknown Hi", "knows no such model"),
        ("run -m owner/large/typo Hi", "no such file or checkpoint"),
        ("run -m owner/large --threads 0 Hi", "threads"),
        ("bench -m owner/large --threads 0", "threads"),
        ("validate owner/draft -m owner/large --engine vllm", "vllm"),
        ("validate owner/draft -m owner/large --select Z", "no such rule"),
        ("validate owner/draft -m owner/large --probe --min-tokens-per-round 2 --select F", "L005"),
    ],
)
def test_a_wrong_name_or_flag_costs_no_weights(line, cause, hub):
    assert_one_error(invoke(*line.split()), cause)
    assert not any("safetensors" in request for request in hub.requests)


def test_a_cache_that_cannot_be_written_is_one_error(checkpoints, tmp_path):
    (tmp_path / "cache").write_text("a file")
    result = invoke("run", "-m", checkpoints / "large", "Hi")
    assert result.exit_code == 2
    assert "Set XDG_CACHE_HOME" in result.stderr.splitlines()[-1]


GGUF_NAMES = [
    ("owner/ggufs", "owner/ggufs"),
    ("hf.co/owner/ggufs:Q4_K_M", "hf.co/owner/ggufs:Q8_0"),
    ("hf.co/owner/ggufs/M-Q4_K_M.gguf", "huggingface.co/owner/ggufs/dflash-M-Q8_0.gguf"),
]
HEADER_LINES = [
    "inspect {0}",
    "validate {1}",
    "validate {1} -m {0} --markdown",
    "validate {1} -m {0} --header-only",
]
LINES = [
    "run -m {0} -md {1} --threads 1 --max-tokens 1 Hi",
    "convert {1} -m {0} -o out.gguf --force",
    *HEADER_LINES,
]


@pytest.mark.parametrize("names", GGUF_NAMES)
def test_only_a_header_is_read_under_any_name(names, hub):
    for line in HEADER_LINES:
        result = invoke(*line.format(*names).split())
        assert result.exit_code == 0, result.stderr
    assert hub.downloads == []


@pytest.mark.parametrize("names", [*GGUF_NAMES, ("owner/large", "hf.co/owner/draft")])
def test_a_stalled_hub_is_waited_for_once_if_the_files_are_cached(names, hub):
    lines = LINES if names in GGUF_NAMES else [*LINES[:3], LINES[4]]
    for stalled in (False, True):
        for line in lines if stalled else lines[:2]:
            result = invoke(*line.format(*names).split())
            assert result.exit_code == 0, result.stderr
        assert len(hub.requests) == 1 or not stalled
        hub.stall()


@pytest.mark.parametrize("names", [*GGUF_NAMES, ("owner/large/folder", "owner/draft/folder")])
def test_a_stalled_hub_is_one_error_if_they_are_not(names, hub):
    hub.stall()
    for line in LINES[:3]:
        hub.requests.clear()
        assert_one_error(invoke(*line.format(*names).split()), "cannot be reached")
        assert len(hub.requests) == 1


def test_a_tag_that_is_not_cached_is_not_said_to_be_missing(hub):
    invoke("convert", "owner/ggufs", "-m", "owner/ggufs")
    hub.stall()
    assert_one_error(invoke("inspect", "owner/ggufs:Q5_K_M"), "cannot be reached")


def test_a_local_folder_does_not_hide_a_name_that_can_only_be_the_hubs():
    Path("owner/ggufs").mkdir(parents=True)
    for name in ("hf.co/owner/ggufs", "owner/ggufs:Q4_K_M"):
        assert json.loads(invoke("inspect", name, "--json").stdout)["role"] == "target"


def test_one_failed_listing_does_not_make_a_checkpoint_look_broken(hub):
    hub.failing_listings = 1
    assert (resolve_checkpoint("owner/large", weights=False).folder / "tokenizer.json").exists()
