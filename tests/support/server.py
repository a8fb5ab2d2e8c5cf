"""`dflash-gguf serve` on a free port of loopback."""

import json
import re
import socket
import subprocess
import sys
import threading
import time

import anthropic
import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from .commands import PATIENCE


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


class Server:
    """`log` has the lines that it has written so far. `before` is Python that it runs first."""

    def __init__(self, *flags, key=None, before=""):
        start = f"{before}\nfrom dflash_gguf.cli.main import main\nmain()"
        command = [sys.executable, "-c", start, "serve", "--port", 0, "--threads", 1, *flags]
        command += ["--api-key", key] if key else []
        self.process = subprocess.Popen(map(str, command), stderr=subprocess.PIPE, text=True)
        self.log = []
        self._reader = threading.Thread(target=self.log.extend, args=[self.process.stderr])
        self._reader.start()
        wait_for(lambda: self.logged("serving") or not self._reader.is_alive())
        self.port = int(re.search(r"http://.*:(\d+)", "".join(self.log))[1])
        self.url, key = f"http://127.0.0.1:{self.port}", key or "none"
        headers = {"Authorization": f"Bearer {key}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=PATIENCE)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key=key, max_retries=0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for client in (self.http, self.openai, self.anthropic):
            client.close()
        self.process.kill()
        self._reader.join()
        self.process.communicate()
        assert not self.logged("Traceback"), "".join(self.log)[-3000:]

    def logged(self, text):
        return [line for line in self.log.copy() if text in line]

    def metric(self, name):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return sum(s.value for family in families for s in family.samples if s.name == name)

    def connect(self, path, body):
        """A socket that has sent a request, and has read nothing."""
        data = json.dumps(body).encode()
        return self.send(request_head(path, len(data)) + data)

    def send(self, data=b""):
        """A socket that has sent `data`, and has read nothing."""
        client = socket.socket()
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.settimeout(PATIENCE)
        client.connect(("127.0.0.1", self.port))
        client.sendall(data)
        return client


def request_head(path, size):
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size}\r\n\r\n".encode()
