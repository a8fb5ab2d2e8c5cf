"""The commands with MTP and EAGLE-3 heads."""

import functools
import json

import numpy as np
import pytest

import dflash_gguf as dg
from dflash_gguf.formats.target.file import read_target
from support.checkpoints import refused
from support.commands import assert_one_error, invoke
from support.gguf_edit import Gguf
from support.heads import HEADS, Eagle, head_alone, recorded_steps, write_head_pair
from support.hub import serve_hub
from support.targets import write_target

RUN = ["run", "--threads", 1, "--max-tokens", 5, "--width", 3, "--raw", "Hi"]


@pytest.fixture(scope="module")
def heads(tmp_path_factory):
    return functools.cache(lambda kind: write_head_pair(tmp_path_factory.mktemp("head"), kind))


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def repos(tmp_path, monkeypatch):
    with serve_hub({}, tmp_path / "hub", monkeypatch) as hub:
        yield hub


def runs_a_head(*flags):
    with recorded_steps() as steps:
        result = invoke(*RUN, *flags)
    assert result.exit_code == 0, result.stderr
    return bool(steps)


def words(*arguments):
    return " ".join(invoke(*arguments).stdout.split())


def test_the_targets_own_head_is_announced_and_can_be_turned_off(heads):
    target, _ = heads("inside")
    assert "own MTP head. --draft none turns it off" in invoke(*RUN, "-m", target).stderr
    flags = ([], ["-md", "auto"], ["-md", "none"])
    assert [runs_a_head("-m", target, *more) for more in flags] == [True, True, False]


def test_inspect_shows_a_targets_head_and_why_one_is_not_used(heads, files):
    target, _ = heads("inside")
    assert "MTP head 1 layer, the draft by default" in words("inspect", target)
    assert json.loads(words("inspect", target, "--json"))["auto_draft"]["id"] == str(target)
    lacking = "not used: the tensor blk.4.nextn.eh_proj.weight is missing"
    assert lacking in words("inspect", heads("own file")[0])
    assert json.loads(words("inspect", files[0], "--json"))["mtp_head"] is None


@pytest.mark.parametrize(
    ("kind", "shown"),
    [
        ("own file", {"role": "mtp-head", "kind": "mtp", "io_mode": "self-contained"}),
        ("assistant", {"role": "mtp-head", "target_hidden_size": 64, "io_mode": "mixed"}),
        ("eagle3", {"role": "eagle-head", "target_layer_ids": [0, 1, 2], "io_mode": "shared"}),
    ],
)
def test_a_heads_file_is_described_and_refused_in_any_other_place(kind, shown, heads):
    target, head = heads(kind)
    assert json.loads(words("inspect", head, "--json")).items() >= shown.items()
    assert "target's width 64" in words("inspect", head)
    for line in (["run", "Hi", "-m"], ["validate"], ["convert"], ["convert", "-m", target]):
        assert_one_error(invoke(*line, head), "runs only beside its target. Give it as --draft")
    assert_one_error(invoke("run", "Hi", "-m", head, "-md", target), "swapped?")


@pytest.mark.parametrize("kind", HEADS)
def test_validate_probe_and_bench_take_every_head(kind, heads, monkeypatch):
    monkeypatch.setattr("dflash_gguf.runtime.measure.answers._TOKENS", 20)
    target, head = heads(kind)
    # A head inside the target needs no second name.
    named = [] if head == target else ["-m", target]
    report = json.loads(words("validate", head, *named, "--strict", "--json"))
    assert (report["ok"], report["engines"]) == (True, {"llama.cpp": "ok", "dflash-gguf": "ok"})
    assert ("draft K/V cache" in report["memory"]["bytes"]) == (kind != "assistant")
    card = words("validate", head, *named, "--markdown")
    assert "| Checks | llama.cpp | dflash-gguf | SHA-256 |" in card
    # A model that is itself published keeps its file's name.
    assert (f"--target {head.name} --draft {head.name}" in card) == (head == target)
    assert_one_error(invoke("validate", head, *named, "--engine", "ik"), "is not known here")
    probed = json.loads(words("validate", head, *named, "--probe", "--threads", 1, "--json"))
    assert (probed["probe"]["width"], probed["findings"][0]["code"]) == (4, "L001")
    pair = ["-m", target] + ["-md", head] * bool(named)
    measured = words("bench", *pair, "--prompts", 1, "--max-tokens", 6, "--threads", 1, "--json")
    settings = json.loads(measured)["comparisons"][0]["settings"]
    assert [(s["width"], s["same_text"]) for s in settings] == [(1, 1), ("auto", 1), (2, 1), (4, 1)]


@pytest.mark.parametrize("kind", ["assistant", "inside"])
def test_the_probe_compares_heads_with_other_drafts(kind, heads, tmp_path, monkeypatch):
    monkeypatch.setattr("dflash_gguf.runtime.measure.answers._LATER_TOKENS", 20)
    target, head = heads(kind)
    twin = write_target(tmp_path / "twin.gguf", HEADS[kind][0])
    drafts = [head, Eagle().write(tmp_path / "e.gguf"), twin]
    said = json.loads(words("validate", *drafts, "-m", target, "--probe", "--threads", 1, "--json"))
    rounds = [draft["tokens_per_round"] for draft in said["comparison"]["drafts"]]
    assert max(rounds[:2]) < 1.5 < rounds[2]


@pytest.mark.parametrize(
    ("options", "codes"),
    [
        ({"seed": 1}, ["P015"]),
        ({"hidden": 96}, ["P001"]),
        ({"vocab": 600}, ["P002", "P009", "P009"]),
        ({"layers": 6}, ["P026"]),
        ({"architecture": "qwen35"}, ["P026"]),
    ],
)
def test_validate_finds_a_head_of_another_model(options, codes, heads, tmp_path):
    other = write_target(tmp_path / "other.gguf", **{"architecture": "qwen3next"} | options)
    assert [f.code for f in dg.validate_draft(heads("own file")[1], other).findings] == codes


def test_validate_finds_a_list_of_tokens_that_reaches_past_the_vocabulary(heads, tmp_path):
    target, head = heads("eagle3")[0], Eagle(listed=100).write(tmp_path / "e.gguf")
    assert dg.validate_draft(head, target).ok
    Gguf.read(head).tensor("d2t", np.arange(500, 600)).write(head)
    assert [f.code for f in dg.validate_draft(head, target).failures] == ["P027"]


def test_splits_are_judged_together(heads, tmp_path):
    def split(file):
        head = {name: t for name, t in file.tensors.items() if ".nextn." in name}
        first = Gguf(file.entries, head).key("split.count", 2, "UINT16")
        rest = Gguf({}, {name: t for name, t in file.tensors.items() if name not in head})
        rest.write(tmp_path / "m-00002-of-00002.gguf")
        return first.write(tmp_path / "m-00001-of-00002.gguf")

    target, _ = heads("inside")
    assert read_target(split(Gguf.read(target))).layer_count == 4
    with refused("an MTP"):
        read_target(path := split(head_alone(target)))
    assert dg.validate_draft(path, target, header_only=True).dialect == "mtp"


@pytest.mark.parametrize("draft", ["owner/repo", "owner/repo:Q8_0", "auto"])
@pytest.mark.parametrize(("kind", "name"), [("own file", "mtp-M"), ("eagle3", "eagle3-M")])
def test_a_repository_gives_its_models_head(kind, name, draft, heads, repos):
    target, head = (path.read_bytes() for path in heads(kind))
    repos.repos["owner/repo"] = {
        "M-Q4_K_M.gguf": target,
        "M-Q8_0.gguf": target,
        f"{name}-BF16.gguf": head,
        f"{name}-Q8_0.gguf": head,
    }
    advice = json.loads(words("inspect", "owner/repo", "--json"))["auto_draft"]["id"]
    assert advice == f"owner/repo/{name}-Q8_0.gguf"
    assert invoke("validate", "owner/repo", "-m", "owner/repo", "--header-only").exit_code == 0
    assert repos.downloads == []
    assert runs_a_head("-m", "owner/repo", "-md", draft)
    assert repos.downloads == ["M-Q4_K_M.gguf", f"{name}-Q8_0.gguf"]
    repos.unplug()
    assert runs_a_head("-m", "owner/repo", "-md", draft)


def test_a_small_models_repository_gives_that_model_and_not_its_head(heads, repos, files):
    target, head = (path.read_bytes() for path in heads("own file"))
    repos.repos["owner/small"] = {"S-Q8_0.gguf": target, "mtp-S-Q8_0.gguf": head}
    assert not runs_a_head("-m", files[0], "-md", "owner/small")
    assert repos.downloads == ["S-Q8_0.gguf"]


def test_auto_passes_over_a_head_that_does_not_fit(heads, repos, files):
    head = heads("own file")[1].read_bytes()
    repos.repos["owner/repo"] = {"M-Q8_0.gguf": files[0].read_bytes(), "mtp-X-Q8_0.gguf": head}
    assert "It cannot be used" in invoke(*RUN, "-m", "owner/repo", "-md", "auto").stderr
    assert repos.downloads == ["M-Q8_0.gguf"]


@pytest.mark.parametrize(
    ("head", "name"),
    [
        ("mtp-M-Q8_0.gguf", "owner/repo"),
        ("mtp-M-Q8_0.gguf", "owner/repo/mtp-M-Q8_0.gguf"),
        ("M-MTP-Q8_0.gguf", "owner/repo:Q8_0"),
        ("M-Q8_0.gguf", "hf.co/owner/repo"),
    ],
)
def test_a_head_on_the_hub_is_downloaded_only_as_a_draft(head, name, heads, repos, files):
    target, path = heads("own file")
    repos.repos["owner/repo"] = {head: path.read_bytes(), "config.json": b"{}"}
    for line in (["run", "Hi", "-m"], ["convert"], ["validate", files[1], "-m"]):
        assert_one_error(invoke(*line, name), "is an MTP")
    assert repos.downloads == []
    assert runs_a_head("-m", target, "-md", name)


@pytest.mark.parametrize(
    ("model", "others", "tag"),
    [
        ("M-F16.gguf", ["mtp-M-Q8_0.gguf", "M-eagle3-Q4_K_M.gguf", "mmproj-Q8_0.gguf"], ""),
        ("M-F16.gguf", ["M-MTP-Q8_0.gguf", "M-LoRA-Q4_K_M.gguf"], ""),
        ("M-UD-Q8_0.gguf", ["M-assistant-Q8_0.gguf", "MTP/M-Q8_0.gguf"], ":Q8_0"),
        ("M-MTP-Q4_K_M.gguf", ["mtp-M-Q4_K_M.gguf"], ":Q4_K_M"),
        ("MTP-M-Q4_K_M.gguf", [], ""),
    ],
)
def test_the_model_is_picked_from_among_the_rest(model, others, tag, heads, repos, files):
    whole, _ = heads("inside")
    head = head_alone(whole).to_bytes()
    repos.repos["owner/repo"] = dict.fromkeys(others, head) | {model: whole.read_bytes()}
    assert json.loads(words("inspect", f"owner/repo{tag}", "--json"))["role"] == "target"
    assert invoke("convert", files[1], "-m", f"owner/repo{tag}").exit_code == 0
    assert repos.downloads == [model]


def test_a_tag_that_only_a_head_has_names_no_target(repos):
    repos.repos["owner/repo"] = {"M-Q4_K_M.gguf": b"", "eagle3-M-F16.gguf": b""}
    said = "has no F16 model: eagle3-M-F16.gguf is an EAGLE-3 head. Name one as"
    assert_one_error(invoke("run", "-m", "owner/repo:F16", "Hi"), said)


def test_a_tilde_in_the_name_of_a_model_with_a_head(tmp_path, monkeypatch):
    target, _ = write_head_pair(tmp_path, "inside")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert dg.validate_draft(f"~/{target.name}", header_only=True).dialect == "mtp"
