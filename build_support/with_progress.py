"""Runs `COMMAND...` of `with_progress.py LABEL COMMAND...`, showing only how far it has got.

All of its output is shown if it fails.
"""

import re
import subprocess
import sys
import time

# Ninja's count of steps, make's percentage, and the lines of pip and Cython that mark a stage.
_STAGE = re.compile(
    r"\[ *\d+(/\d+|%)\]|Cythonizing \S+|building '\S+'|(Collecting|Downloading) \S+"
    r"|Installing (build dependencies|collected packages)"
)
# Between lines in a log, where one cannot replace the last.
_LOG_SECONDS = 15


def main(label: str, *command: str) -> int:
    """The command's exit status."""
    print(label, flush=True)
    output, live = [], sys.stdout.isatty()
    started = shown = time.monotonic()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as process:
        assert process.stdout
        for line in process.stdout:
            output.append(line)
            stage, now = _STAGE.search(line), time.monotonic()
            if stage and (live or now > shown + _LOG_SECONDS):
                shown, status = now, f"  {now - started:3.0f} s  {stage[0][:60]}"
                print(f"\r\033[K{status}" if live else status, end="" if live else "\n", flush=True)
    if live:
        print("\r\033[K", end="")
    if process.returncode:
        sys.stderr.writelines(output)
    return process.returncode


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
