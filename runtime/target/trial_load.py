"""Asking libllama whether it runs a target: in a child process, since it may answer by aborting."""

import functools
import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence

from ...formats.errors import DFlashError
from ...formats.target.file import TargetFile
from ...validate.findings import OURS
from ...validate.rules import target as rules
from ...validate.rules.target import TrialLoad

_CRASHES = (signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)
# The folders of the machine that built libllama, and the names of the functions that log.
_NOISE = re.compile(r"^(/\S*/|\w+: (error loading model: )?|\s*what\(\):\s*)")


def try_loading(target: TargetFile, layers: Sequence[int], threads: int = 1) -> TrialLoad:
    """Load `target` on the CPU and run it while capturing `layers`, once for each state of it."""
    request = {
        "paths": [os.fspath(path.absolute()) for path in target.paths],
        "layers": sorted(set(map(int, layers))),
        "native_taps": target.has_layer_taps,
        "threads": threads,
    }
    try:
        versions = tuple((s.st_ino, s.st_size, s.st_ctime_ns) for s in map(os.stat, target.paths))
        return _ask_child(json.dumps(request), versions)
    except OSError as error:
        cause = f"its trial load did not finish ({error})"
        raise DFlashError(target.path, cause, "Free some memory, or reinstall.") from None


def require_loadable(target: TargetFile, layers: Sequence[int], threads: int) -> None:
    """Raise if libllama would refuse `target`, abort on it, or not show one of `layers`."""
    trial = try_loading(target, layers, threads)
    # A target that is not causal runs well enough by itself.
    for finding in rules.check(target, TrialLoad(trial.failure, trial.missing_layers)):
        if OURS in finding.stops:
            cause = f"{finding.message} ({finding.code})"
            raise DFlashError(target.path, cause, f"{finding.fix}.")


@functools.lru_cache(maxsize=64)
def _ask_child(request: str, _versions: object) -> TrialLoad:
    search_path = os.pathsep.join(str(entry) for entry in sys.path if entry)
    child = subprocess.run(
        [sys.executable, "-P", "-m", f"{__package__}.trial_worker"],
        input=request + "\n",
        capture_output=True,
        text=True,
        errors="replace",
        env=os.environ
        | {"PYTHONPATH": search_path, "GGML_NO_BACKTRACE": "1", "OPENBLAS_NUM_THREADS": "1"},
        # Ctrl-C is the parent's to handle.
        start_new_session=True,
    )
    last_words = child.stderr.strip().rpartition("\n")[2]
    if -child.returncode in _CRASHES:
        cause = _tidy(last_words) or signal.Signals(-child.returncode).name
        return TrialLoad(f"it aborts ({cause})")
    if child.returncode:
        raise ChildProcessError(last_words or f"status {child.returncode}")
    outcome = json.loads(child.stdout.splitlines()[-1])
    if "failure" in outcome:
        return TrialLoad(_tidy(outcome["failure"]))
    return TrialLoad(None, tuple(outcome["missing_layers"]), outcome["causal"])


def _tidy(message: str) -> str:
    return _NOISE.sub("", message)[:300]
