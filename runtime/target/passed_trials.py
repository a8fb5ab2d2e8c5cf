"""The trial loads that went well, kept on disk so that a later process need not repeat them."""

import json
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from xxhash import xxh3_128_hexdigest

from ...formats.cache import cache_folder, sample_of, status_of
from ...validate.rules.target import TrialLoad

_PACKAGE = Path(__file__).parents[2]
# All that a trial runs.
_CODE = "cython_ext/*.so", "cython_ext/lib/*", "runtime/target/trial_*.py"
_MOST_KEPT = 256


def trial_key(request: object, paths: Iterable[Path]) -> str:
    """It changes with the request, with the files at `paths` and with this installation."""
    files = [(status_of(path), sample_of(path)) for path in paths]
    return xxh3_128_hexdigest(json.dumps([request, files, _installation()]).encode())


def recall(key: str) -> TrialLoad | None:
    """None if there is no such trial, or its record is damaged."""
    try:
        record = json.loads((_folder() / key).read_bytes())
        return TrialLoad(missing_layers=tuple(record["missing_layers"]), causal=record["causal"])
    except (OSError, ValueError, LookupError, TypeError):
        return None


def remember(key: str, trial: TrialLoad) -> None:
    """A failure is not kept, since it may come from a passing lack of memory."""
    if trial.failure or trial.adapter_failure or trial.head_failure:
        return
    with suppress(OSError):  # The cache may be read-only.
        (folder := _folder()).mkdir(parents=True, exist_ok=True)
        record = {"missing_layers": trial.missing_layers, "causal": trial.causal}
        (folder / key).write_text(json.dumps(record))
        for old in sorted(folder.iterdir(), key=lambda path: path.stat().st_mtime)[:-_MOST_KEPT]:
            old.unlink()


def _folder() -> Path:
    return cache_folder() / "trials"


@cache
def _installation() -> list[str]:
    files = sorted(path for pattern in _CODE for path in _PACKAGE.glob(pattern))
    return [f"{path} {status_of(path)}" for path in files]
