"""Downloads from a hub of our own on the loopback interface."""

import pytest
from huggingface_hub import constants, get_session

from dflash_gguf.formats.hub.remote import read_remote_header
from dflash_gguf.formats.hub.resolve import find_gguf, resolve_checkpoint, resolve_gguf
from support.checkpoints import refused
from support.gguf_edit import Gguf
from support.hub import COMMITS, serve_hub

SPLITS = [f"q8/target-0000{i}-of-00002.gguf" for i in (1, 2)]
REPOS = {
    "owner/draft": ["config.json", "w.safetensors", "w.bin", "model.py", "old/w.safetensors"],
    "owner/pickled": ["config.json", "pytorch_model.bin", "optimizer.pt", "x.safetensors"],
    "owner/chat": ["config.json", "additional_chat_templates/tools.jinja", "old/chat.jinja"],
    "owner/lora": ["adapter_config.json", "adapter_model.safetensors"],
    "owner/big": ["w.safetensors", "sub/config.json", "sub/d.safetensors", "sub/mask_embedding.pt"],
    "owner/ggufs": [*SPLITS, "other.gguf"],
    "owner/kit": [
        "M-Q8_0.gguf",
        "M-DFlash-b16-q8_0.gguf",
        "M-IQ4_XS-imatrix.gguf",
        "M.imatrix.gguf",
    ],
    "owner/quants": [
        *(f"M-{tag}.gguf" for tag in ("BF16", "F16", "IQ4_XS", "Q4_K_M", "Q4_K_S", "UD-Q4_K_M")),
        *(f"Q8_0/M-Q8_0-0000{i}-of-00002.gguf" for i in (1, 2)),
        *("mmproj-F16.gguf", "dflash-M-Q8_0.gguf", "a-Q2_K.gguf", "b-Q2_K.gguf", "m.q6_k.gguf"),
    ],
}


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """Serves `REPOS`, in which each file holds its name."""
    monkeypatch.chdir(tmp_path)
    repos = {repo: {file: file.encode() for file in files} for repo, files in REPOS.items()}
    with serve_hub(repos, tmp_path / "cache", monkeypatch) as server:
        yield server


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("owner/draft", ["config.json", "w.safetensors"]),
        ("owner/pickled", ["config.json", "pytorch_model.bin"]),
        ("owner/chat", ["additional_chat_templates/tools.jinja", "config.json"]),
        ("owner/lora", ["adapter_config.json"]),
        ("owner/big/sub", ["config.json", "d.safetensors", "mask_embedding.pt"]),
    ],
)
def test_only_what_is_needed_comes_down(name, files):
    location = resolve_checkpoint(name, "v2")
    assert (location.name, location.revision) == (name, COMMITS["v2"])
    assert names(location.folder) == files


def test_the_description_can_come_without_the_weights():
    assert names(resolve_checkpoint("owner/draft", weights=False).folder) == ["config.json"]


def test_a_gguf_comes_with_its_splits():
    path = resolve_gguf(f"owner/ggufs/{SPLITS[1]}")
    assert path.read_text() == SPLITS[0]
    assert names(path.parents[1]) == SPLITS


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("owner/quants", "M-Q4_K_M.gguf"),
        ("hf.co/owner/quants:latest", "M-Q4_K_M.gguf"),
        ("owner/quants:q4_k_s", "M-Q4_K_S.gguf"),
        ("owner/quants:UD-Q4_K_M", "M-UD-Q4_K_M.gguf"),
        ("owner/kit:IQ4_XS", "M-IQ4_XS-imatrix.gguf"),
        ("owner/kit:Q8_0", "M-Q8_0.gguf"),
        ("hf.co/owner/kit/M-Q8_0.gguf", "M-Q8_0.gguf"),
        ("owner/quants:F16", "M-F16.gguf"),
        ("owner/quants:Q6_K", "m.q6_k.gguf"),
        ("owner/quants:Q8_0", "Q8_0/M-Q8_0-00001-of-00002.gguf"),
    ],
)
def test_a_tag_picks_its_file_and_then_needs_no_network(name, file, hub):
    assert resolve_gguf(name).read_text() == file
    hub.unplug()
    assert resolve_gguf(name).read_text() == file


def test_a_draft_beside_its_target_is_picked_as_the_draft():
    assert find_gguf("owner/quants", draft=True) == "owner/quants/dflash-M-Q8_0.gguf"
    assert find_gguf("owner/kit:Q8_0", draft=True) == "owner/kit/M-DFlash-b16-q8_0.gguf"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("owner/quants:Q4_K", r"has no Q4_K file\. Name one .* M-Q4_K_M\.gguf"),
        ("owner/quants:Q2_K", r"several files .* a-Q2_K\.gguf, b-Q2_K\.gguf"),
        ("owner/draft:Q8_0", "has no GGUF.*convert owner/draft"),
    ],
)
def test_a_tag_is_never_guessed(name, message):
    with refused(message):
        resolve_gguf(name)


def test_a_local_path_wins_over_an_id(tmp_path):
    (tmp_path / "owner/draft").mkdir(parents=True)
    assert resolve_checkpoint("owner/draft").folder.resolve() == tmp_path / "owner/draft"
    assert str(resolve_gguf("owner/draft/typo.gguf")) == "owner/draft/typo.gguf"
    with refused("--revision applies to a Hugging Face id"):
        resolve_checkpoint("owner/draft", "v2")


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("owner/gated", None, r"gated \(401\). Accept its terms"),
        ("owner/unknown", None, "no such local path, and Hugging Face knows no such model"),
        ("owner/draft", "v9", "no revision 'v9'"),
        ("owner/ggufs", None, "owner/repo/file.gguf"),
        ("./owner/draft", None, "no such file or folder"),
    ],
)
def test_what_is_out_of_reach_is_explained(name, revision, message):
    with refused(f"{name}: .*{message}"):
        resolve_checkpoint(name, revision)


def test_without_a_network_only_the_cache_serves(hub):
    cached = resolve_checkpoint("owner/draft")
    hub.unplug()
    assert resolve_checkpoint("owner/draft") == cached
    with refused("cannot be reached.*Check the network"):
        resolve_checkpoint("owner/pickled")
    with refused("cannot be reached"):
        resolve_gguf("owner/ggufs/other.gguf")


@pytest.mark.parametrize("status", [401, 403, 429, 500, 503])
@pytest.mark.parametrize("fetch", [resolve_gguf, read_remote_header])
def test_an_error_keeps_its_status(fetch, status):
    with refused(rf"d\.gguf: .*{status}"):
        fetch(f"owner/{status}/d.gguf")


def test_a_header_comes_from_the_cache_with_or_without_a_network(hub, tmp_path):
    name = "owner/ggufs/other.gguf"
    resolve_gguf(name).write_bytes(Gguf().key("general.name", "cached").to_bytes())
    assert read_remote_header(name).metadata == {"general.name": "cached"}
    hub.unplug()
    assert read_remote_header(name).metadata == {"general.name": "cached"}


def test_a_new_revision_of_a_cached_file_is_fetched(hub):
    name = "owner/ggufs/other.gguf"
    resolve_gguf(name)
    hub.main = "3" * 40
    assert (resolve_gguf(name).read_text(), hub.downloads) == ("other.gguf", ["other.gguf"])
    hub.repos["owner/ggufs"]["other.gguf"], hub.main = b"new", "4" * 40
    assert resolve_gguf(name).read_text() == "new"


def test_a_stall_after_the_first_answer_ends_too(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    hub.repos["owner/xet"] = {"m.gguf": b"weights"}
    with refused("cannot be reached"):
        resolve_gguf("owner/xet/m.gguf")
    assert "/stalled-token" in hub.requests
    assert get_session().timeout.read is None


def test_a_cached_gguf_is_still_found_offline_after_the_repository_has_moved_on(hub):
    resolve_gguf("owner/ggufs/other.gguf")
    hub.main = COMMITS["v2"]
    for file in ("other.gguf", SPLITS[0]):
        resolve_gguf(f"owner/ggufs/{file}")
    hub.stall()
    assert resolve_gguf("owner/ggufs/other.gguf").read_text() == "other.gguf"
    assert hub.downloads.count("other.gguf") == 1
