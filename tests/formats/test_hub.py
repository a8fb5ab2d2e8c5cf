"""Downloads from a hub of our own on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from dflash_gguf.formats.hub import resolve_checkpoint, resolve_gguf
from dflash_gguf.formats.remote import read_remote_header
from support.checkpoints import refused
from support.gguf_edit import Gguf

COMMITS = {"main": "1" * 40, "v2": "2" * 40, "1" * 40: "1" * 40, "2" * 40: "2" * 40}
SPLITS = [f"q8/target-0000{i}-of-00002.gguf" for i in (1, 2)]
REPOS = {
    "owner/draft": ["config.json", "w.safetensors", "w.bin", "model.py", "old/w.safetensors"],
    "owner/pickled": ["config.json", "pytorch_model.bin", "optimizer.pt"],
    "owner/big": ["w.safetensors", "sub/config.json", "sub/d.safetensors", "sub/mask_embedding.pt"],
    "owner/ggufs": [*SPLITS, "other.gguf"],
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/", 4)
        owner, name, action, revision, *file = parts
        files = REPOS.get(f"{owner}/{name}")
        if name == "gated":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if name.isdigit():
            return self.reply(int(name), {})
        if files is None:
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        if revision not in COMMITS:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if action == "tree":
            listed = [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in files]
            return self.reply(200, {}, json.dumps(listed).encode())
        if file[0] not in files:
            return self.reply(404, {"X-Error-Code": "EntryNotFound"})
        body = file[0].encode()
        tag = hashlib.sha256(body).hexdigest()
        return self.reply(200, {"X-Repo-Commit": COMMITS[revision], "ETag": tag}, body)

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def unplug(tmp_path, monkeypatch):
    """Serves `REPOS` as the only hub; calling it takes the server away."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    # The client waits between retries.
    monkeypatch.setattr("time.sleep", lambda _: None)
    monkeypatch.chdir(tmp_path)

    def stop():
        server.shutdown()
        server.server_close()

    yield stop
    stop()


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("owner/draft", ["config.json", "w.safetensors"]),
        ("owner/pickled", ["config.json", "pytorch_model.bin"]),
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


def test_without_a_network_only_the_cache_serves(unplug):
    cached = resolve_checkpoint("owner/draft")
    unplug()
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


def test_a_header_comes_from_the_cache_with_or_without_a_network(unplug, tmp_path):
    name = "owner/ggufs/other.gguf"
    resolve_gguf(name).write_bytes(Gguf().key("general.name", "cached").to_bytes())
    assert read_remote_header(name).metadata == {"general.name": "cached"}
    unplug()
    assert read_remote_header(name).metadata == {"general.name": "cached"}
