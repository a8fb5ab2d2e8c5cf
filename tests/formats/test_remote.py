import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from dflash_gguf.formats.errors import DFlashError
from dflash_gguf.validate import check_draft
from support.gguf_edit import draft_gguf
from support.targets import write_target

MIB = 1 << 20


class Hub(BaseHTTPRequestHandler):
    """Redirects to the file's store as the hub does, and counts what it sends."""

    def do_GET(self):
        name = self.path.rpartition("/")[2]
        path = self.server.folder / name
        if self.server.outages:
            self.reply(self.server.outages.pop(), {})
        elif name == "gated.gguf":
            self.reply(401, {"X-Error-Code": "GatedRepo"})
        elif not path.exists():
            self.reply(404, {"X-Error-Code": "EntryNotFound"})
        elif self.path.startswith("/owner/repo/resolve/main/"):
            self.reply(302, {"Location": f"/store/{name}"})
        elif not self.server.ranges:
            self.reply(200, {}, b"GGUF")
        else:
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            data = path.read_bytes()
            part = data[first : last + 1]
            self.reply(206, {"Content-Range": f"bytes {first}-{last}/{len(data)}"}, part)

    def reply(self, status, headers, body=b""):
        self.server.sent += len(body)
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.sent, server.ranges, server.outages = tmp_path, 0, True, []
        template = "/{repo_id}/resolve/{revision}/{filename}"
        url = f"http://127.0.0.1:{server.server_port}{template}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_pair_is_validated_from_its_headers(hub, tmp_path):
    target = write_target(tmp_path / "t.gguf", splits=2)
    file = draft_gguf(target).tensor("fc.weight", (64, 1 << 16))
    draft = file.write(tmp_path / "d.gguf")
    remote = check_draft("owner/repo/d.gguf", f"owner/repo/{target.name}")
    local = check_draft(draft, target)
    assert [f.message for f in remote.findings] == [f.message for f in local.findings]
    assert [f.code for f in remote.failures] == ["F010"]
    assert hub.sent < 3 * MIB < 16 * MIB < draft.stat().st_size


def test_cut_off_upload_is_found(hub, tmp_path):
    data = draft_gguf(write_target(tmp_path / "t.gguf")).to_bytes()
    (tmp_path / "d.gguf").write_bytes(data[:-100])
    assert [f.code for f in check_draft("owner/repo/d.gguf").failures] == ["F001"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("absent", "no such file"), ("gated", "gated"), ("t", "does not answer range requests")],
)
def test_failures_are_named(name, cause, hub, tmp_path):
    write_target(tmp_path / "t.gguf")
    hub.ranges = False
    with pytest.raises(DFlashError, match=rf"owner/repo/{name}\.gguf: .*{cause}"):
        check_draft(f"owner/repo/{name}.gguf")


def test_a_busy_hub_is_asked_again(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    draft_gguf(write_target(tmp_path / "t.gguf")).write(tmp_path / "d.gguf")
    hub.outages = [429, 503]
    assert check_draft("owner/repo/d.gguf").ok
    assert not hub.outages
