"""The child processes that render chat templates, parse replies and try grammars."""

import atexit
import contextlib
import json
import os
import queue
import signal
import subprocess
import sys

CPU_SECONDS = 2.0
# Seconds to wait for a busy worker. Starting another takes about as long.
_PATIENCE = 0.05
_KEPT = 4


class _Worker:
    """A sandbox_worker process, started on first use and again whenever it has died."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, request: str, again: bool = True) -> tuple[str, str]:
        try:
            reply = self._exchange(request)
        except OSError as error:
            self.stop()
            return "lost", f"the process that runs it cannot start ({error})"
        except BaseException:
            # Else the next caller would read this caller's reply.
            self.stop()
            raise
        if reply.endswith(b"\n"):
            outcome, text = json.loads(reply)
            return outcome, text
        if (status := self.stop()) == -signal.SIGPROF:
            return "failed", "it takes too long"
        if status in (-signal.SIGSEGV, -signal.SIGBUS):
            return "failed", "it nests too deeply"
        if again:
            # Something else killed it, such as the system when memory ran short.
            return self.ask(request, again=False)
        return "lost", f"the process that runs it ended with status {status}"

    def stop(self) -> int | None:
        """End the process, and return its exit status."""
        process, self._process = self._process, None
        if process is None:
            return None
        with contextlib.suppress(BrokenPipeError), process:
            process.kill()
        return process.returncode

    def _exchange(self, request: str) -> bytes:
        if self._process is None or self._process.poll() is not None:
            self.stop()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.sandbox_worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(str(p) for p in sys.path if p)},
                # Ctrl-C is the parent's to handle.
                start_new_session=True,
            )
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(request.encode() + b"\n")
        self._process.stdin.flush()
        return self._process.stdout.readline()


class _Pool:
    """One worker, and more only while a slow task would hold up other callers."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Start with no process, as a forked child must: the running ones are its parent's."""
        self._idle: queue.LifoQueue[_Worker] = queue.LifoQueue(_KEPT)
        self._idle.put(_Worker())

    def ask(self, task: str, *arguments: object, seconds: float = CPU_SECONDS) -> tuple[str, str]:
        """The outcome of one of sandbox_worker's tasks, and the text or the cause.

        The outcome is `text`, `refused` by a template, `failed`, or `lost` with its process.
        """
        request = json.dumps([seconds, task, *arguments])
        try:
            worker = self._idle.get(timeout=_PATIENCE)
        except queue.Empty:
            worker = _Worker()
        try:
            return worker.ask(request)
        finally:
            try:
                self._idle.put_nowait(worker)
            except queue.Full:
                worker.stop()

    def stop(self) -> None:
        while not self._idle.empty():
            self._idle.get().stop()


_pool = _Pool()
ask_sandbox = _pool.ask
atexit.register(_pool.stop)
os.register_at_fork(after_in_child=_pool.forget)
