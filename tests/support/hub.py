"""A Hugging Face hub of our own on the loopback interface."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

COMMITS = {"main": "1" * 40, "v2": "2" * 40, "1" * 40: "1" * 40, "2" * 40: "2" * 40}


class _Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        parts = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/", 4)
        owner, name, action, revision, *file = parts
        files = self.server.repos.get(f"{owner}/{name}")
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
        body = files[file[0]]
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


@contextmanager
def serve_hub(repos, cache, monkeypatch):
    """Serves `repos`, each a dict of its files' bytes, as the only hub until `unplug` is called."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Hub)
    server.repos, server.requests = repos, []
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

    def unplug():
        server.shutdown()
        server.server_close()

    server.unplug = unplug
    try:
        yield server
    finally:
        unplug()
