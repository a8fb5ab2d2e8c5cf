"""Other engines, each as a llama-server of its own on the loopback address."""

import argparse
import http.client
import json
import re
import shlex
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

CONTEXT = 1024
MAINLINE_DRAFT = "-md {draft} --spec-type draft-dflash --spec-draft-n-max {guesses}"


@dataclass(frozen=True)
class Peer:
    """`command` starts its server; `draft_flags` adds `{draft}` with `{guesses}` a round."""

    name: str
    command: str
    draft_flags: str


def add_arguments(parser: argparse.ArgumentParser, needs_draft: bool = True) -> None:
    """The options that every comparison takes."""
    parser.add_argument("target", type=Path)
    parser.add_argument("draft", type=Path, nargs=None if needs_draft else "?")
    parser.add_argument("--llama-server", help="llama.cpp's llama-server")
    parser.add_argument("--draft-flags", default=MAINLINE_DRAFT, help="llama.cpp's, for the draft")
    parser.add_argument(
        "--peer",
        nargs=3,
        action="append",
        default=[],
        metavar=("NAME", "COMMAND", "DRAFT_FLAGS"),
        help="a further llama.cpp-style server; its draft flags may use {draft} and {guesses}",
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--plot", type=Path)


def from_arguments(args: argparse.Namespace) -> list[Peer]:
    """llama.cpp first, then the others."""
    others = [Peer(*given) for given in args.peer]
    if args.llama_server is None:
        return others
    return [Peer("llama.cpp", shlex.quote(args.llama_server), args.draft_flags), *others]


def peak_memory(pid: int) -> float:
    """A process's largest resident set so far, in MiB."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024


@dataclass(frozen=True)
class Server:
    """A running peer. It decodes greedily and, unless told to, reuses no prompt."""

    port: int
    pid: int

    @contextmanager
    def post(self, path: str, body: object) -> Iterator[http.client.HTTPResponse]:
        """The response to a JSON request."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                yield response

    def _post(
        self, tokens: list[int], **fields: object
    ) -> AbstractContextManager[http.client.HTTPResponse]:
        body = {"prompt": tokens, "temperature": 0, "top_k": 1, "cache_prompt": False, **fields}
        return self.post("/completion", body)

    def timings(self, tokens: list[int], max_tokens: int, **fields: object) -> dict[str, Any]:
        """The server's own account of one completion."""
        with self._post(tokens, n_predict=max_tokens, **fields) as response:
            timings: dict[str, Any] = json.load(response)["timings"]
        return timings

    def token_times(
        self, tokens: list[int], count: int, limit: int, **fields: object
    ) -> list[float]:
        """When each of the first `count` tokens of a completion of `limit` arrived."""
        times = []
        with self._post(
            tokens, n_predict=limit, stream=True, ignore_eos=True, **fields
        ) as response:
            for line in response:
                if line.startswith(b"data:"):
                    times.append(time.perf_counter())
                if len(times) == count:
                    break
        # Queues behind the abandoned completion, so that nothing is still running afterwards.
        self.timings(tokens, 1, **fields)
        return times

    def ready(self) -> bool:
        """Whether the model has loaded."""
        try:
            with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
                connection.request("GET", "/health")
                return connection.getresponse().status == 200
        except OSError:
            return False


def free_port() -> int:
    """One that nothing listens on now."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port: int = free.getsockname()[1]
    return port


def serve(
    peer: Peer,
    target: Path,
    draft: Path | None,
    threads: int,
    width: int,
    context: int = CONTEXT,
    parallel: int = 1,
) -> AbstractContextManager[Server]:
    """Run `peer` at `width`; 1 means without the draft. Each of its slots has `context`."""
    port = free_port()
    command = [*shlex.split(peer.command), "-m", str(target.resolve())]
    command += f"--host 127.0.0.1 --port {port} -t {threads} --cache-ram 0".split()
    command += f"-c {context * parallel} -np {parallel}".split()
    if draft and width > 1:
        command += [
            flag.format(draft=draft.resolve(), guesses=width - 1)
            for flag in shlex.split(peer.draft_flags)
        ]
    return running(command, port)


@contextmanager
def running(command: list[str], port: int) -> Iterator[Server]:
    """The server that `command` starts on `port`, once it has loaded."""
    command[0] = str(Path(shutil.which(command[0]) or command[0]).absolute())
    with (
        tempfile.TemporaryFile() as log,
        # ik's server leaves a log in its working folder.
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, stdout=log, stderr=log, cwd=folder) as process,
    ):
        try:
            server = Server(port, process.pid)
            while not server.ready():
                if process.poll() is not None:
                    log.seek(0)
                    said = log.read()[-2000:].decode(errors="replace")
                    raise SystemExit(f"{shlex.join(command)} failed:\n{said}")
                time.sleep(0.2)
            yield server
        finally:
            process.kill()
