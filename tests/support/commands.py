"""Running `dflash-gguf`, in this process or as a user would."""

import contextlib
import os
import pty
import select
import subprocess
import sys
import termios
import time

from click.testing import CliRunner

from dflash_gguf.cli.main import main

PROGRAM = [sys.executable, "-m", "dflash_gguf.cli"]
PATIENCE = 120


def invoke(*arguments, charset="utf-8", **options):
    return CliRunner(charset).invoke(
        main, list(map(str, arguments)), catch_exceptions=False, **options
    )


def assert_one_error(result, cause):
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert cause in result.stderr


class Terminal:
    """The program on a pseudo-terminal of its own, so that Ctrl-C is a key like any other."""

    def __init__(self, *arguments, kind="xterm"):
        self._screen, side = pty.openpty()
        termios.tcsetwinsize(side, (24, 100))
        self.shown, self._read = b"", 0
        start = (
            "import os, signal; os.login_tty(0); "
            "signal.signal(signal.SIGINT, signal.default_int_handler); "
            "from dflash_gguf.cli.main import main; main()"
        )
        self._process = subprocess.Popen(
            [sys.executable, "-c", start, *map(str, arguments)],
            stdin=side,
            stdout=side,
            stderr=side,
            # Nothing here answers a request for the cursor's position.
            env={**os.environ, "TERM": kind, "PROMPT_TOOLKIT_NO_CPR": "1"},
        )
        os.close(side)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        os.close(self._screen)

    def type(self, keys):
        os.write(self._screen, keys.encode())

    def expect(self, text):
        """Wait for `text` to show, after whatever was last waited for."""
        deadline = time.monotonic() + PATIENCE
        while (at := self.shown.find(text.encode(), self._read)) < 0:
            assert self._more(deadline), f"{text!r} never showed: {self.shown[-500:]!r}"
        self._read = at + len(text)

    def status(self):
        deadline = time.monotonic() + PATIENCE
        while self._more(deadline):
            pass
        return self._process.wait(PATIENCE)

    def _more(self, deadline):
        data = b""
        with contextlib.suppress(OSError):  # how Linux says that the other side has closed
            if select.select([self._screen], [], [], max(deadline - time.monotonic(), 0))[0]:
                data = os.read(self._screen, 4096)
        self.shown += data
        return bool(data)
