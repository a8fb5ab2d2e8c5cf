"""A Hugging Face hub of our own on the loopback interface."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

COMMITS = {"main": "1" * 40, "v2": "2" * 40, "1" * 40: "1" * 40, "2" * 40: "2" * 40}
_PAGE = 8


class _Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if self.server.stalled or self.path == "/stalled-token":
            return self.server.closing.wait()
        parts = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/", 4)
        owner, name, action, revision, *file = parts
        files = self.server.repos.get(f"{owner}/{name}")
        if name == "gated":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if name.isdigit():
            return self.reply(int(name), {})
        if files is None:
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        commit = (
            self.server.main if revision in ("main", self.server.main) else COMMITS.get(revision)
        )
        if not commit:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if action == "tree" and self.server.failing_listings:
            self.server.failing_listings -= 1
            return self.reply(503, {})
        if action == "tree":
            return self.list_page(list(files))
        if file[0] not in files:
            return self.reply(404, {"X-Error-Code": "EntryNotFound"})
        body = files[file[0]]
        tag = hashlib.sha256(body).hexdigest()
        headers = {"X-Repo-Commit": commit, "ETag": tag}
        if name == "xet":
            route = f"http://{self.headers['Host']}/stalled-token"
            headers |= {"X-Xet-Hash": tag, "X-Xet-Refresh-Route": route}
        if wanted := self.headers["Range"]:
            first, last = map(int, re.findall(r"\d+", wanted))
            headers["Content-Range"] = f"bytes {first}-{last}/{len(body)}"
            return self.reply(206, headers, body[first : last + 1])
        if self.command == "GET":
            self.server.downloads.append(file[0])
        return self.reply(200, headers, body)

    do_HEAD = do_GET

    def list_page(self, files):
        url, _, cursor = self.path.partition("&cursor=")
        start = int(cursor or 0)
        page = files[start : start + _PAGE]
        listed = [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in page]
        link = f'<http://{self.headers["Host"]}{url}&cursor={start + _PAGE}>; rel="next"'
        self.reply(
            200, {"Link": link} if files[start + _PAGE :] else {}, json.dumps(listed).encode()
        )

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serve_hub(repos, cache, monkeypatch):
    """Serves `repos`, each a dict of its files' bytes, as the only hub until `unplug` is called.

    `main` is the commit of that branch, and `downloads` lists the files that were sent whole.
    After `stall`, it takes requests and answers none.
    """
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Hub)
    server.repos, server.requests, server.downloads = repos, [], []
    server.main, server.stalled, server.closing = COMMITS["main"], False, threading.Event()
    server.failing_listings = 0
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(cache),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    # The client waits between retries.
    monkeypatch.setattr("time.sleep", lambda _: None)

    # A port may come round again.
    monkeypatch.setattr("dflash_gguf.formats.hub.client._silent_until", {})

    def stall():
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
        server.stalled = True
        server.requests.clear()

    def unplug():
        server.closing.set()
        server.shutdown()
        server.server_close()

    server.stall, server.unplug = stall, unplug
    try:
        yield server
    finally:
        unplug()
