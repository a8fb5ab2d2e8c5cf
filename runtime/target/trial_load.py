"""Asking libllama whether it runs a target: in a child process, since it may answer by aborting."""

import functools
import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ...formats.errors import DFlashError
from ...formats.target.adapter import RIGHT_BASE
from ...formats.target.architectures import HEAD_STATE
from ...formats.target.file import TargetFile
from ...formats.target.head import HeadFile
from ...validate.findings import OURS
from ...validate.rules import target as rules
from ...validate.rules.head import NOT_RUN
from ...validate.rules.target import TrialLoad
from .passed_trials import recall, remember, trial_key

_CRASHES = (signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)
# The folders of the machine that built libllama, and the names of the functions that log.
_NOISE = re.compile(r"^(/\S*/|\w+: (error loading model: )?|\s*what\(\):\s*)")


def try_loading(
    target: TargetFile, layers: Sequence[int], threads: int = 1, head: HeadFile | None = None
) -> TrialLoad:
    """Load `target` on the CPU and run it while capturing `layers`, once for each state of it.

    Then run it with its adapter, and run any `head` on those layers.
    """
    layers = list(map(int, layers))
    request = {
        "paths": _absolute(target.paths),
        "capture": {"layers": sorted(set(layers)), "native_taps": target.has_layer_taps},
        "adapter": target.adapter and os.fspath(target.adapter.absolute()),
        "head": head
        and {
            "paths": _absolute(head.paths),
            "kind": head.kind,
            "steps": head.trained_steps,
            # An MTP head may be tried with the layers of other drafts captured too.
            "taps": [HEAD_STATE] if head.kind == "mtp" else layers,
            "shares_cells": head.shares_cells,
        },
    }
    paths = [*target.paths, *(head.paths if head else ()), *filter(None, [target.adapter])]
    try:
        key = trial_key(request, paths)
        if not (trial := recall(key)):
            trial = _ask_child(json.dumps(request | {"threads": threads}), key)
            remember(key, trial)
        return trial
    except OSError as error:
        cause = f"its trial load did not finish ({error})"
        raise DFlashError(target.path, cause, "Free some memory, or reinstall.") from None


def require_loadable(
    target: TargetFile, layers: Sequence[int], threads: int, head: HeadFile | None = None
) -> None:
    """Raise if libllama would not run `target` or `head`, or not show one of `layers`."""
    trial = try_loading(target, layers, threads, head)
    # A target that is not causal runs well enough by itself.
    for finding in rules.check(target, TrialLoad(trial.failure, trial.missing_layers)):
        if OURS in finding.stops:
            cause = f"{finding.message} ({finding.code})"
            raise DFlashError(target.path, cause, f"{finding.fix}.")
    if target.adapter and trial.adapter_failure:
        cause = f"libllama cannot apply it to this target: {trial.adapter_failure}"
        raise DFlashError(target.adapter, cause, RIGHT_BASE)
    if head and trial.head_failure:
        cause = f"libllama cannot run this head: {trial.head_failure} ({NOT_RUN.code})"
        raise DFlashError(head.path, cause, f"{NOT_RUN.fix}.")


def _absolute(paths: Sequence[Path]) -> list[str]:
    return [os.fspath(path.absolute()) for path in paths]


@functools.lru_cache(maxsize=64)
def _ask_child(request: str, _key: str) -> TrialLoad:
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
    said = [json.loads(line) for line in child.stdout.splitlines() if line.startswith('{"')]
    outcome = {key: value for line in said for key, value in line.items()}
    failure = outcome.get("failure") and _tidy(outcome["failure"])
    if -child.returncode in _CRASHES:
        failure = f"it aborts ({_tidy(last_words) or signal.Signals(-child.returncode).name})"
    elif child.returncode:
        raise ChildProcessError(last_words or f"status {child.returncode}")
    if "causal" not in outcome:
        return TrialLoad(failure)
    blamed = {outcome.get("trying", "failure"): failure}
    return TrialLoad(
        missing_layers=tuple(outcome["missing_layers"]), causal=outcome["causal"], **blamed
    )


def _tidy(message: str) -> str:
    return _NOISE.sub("", message)[:300]
