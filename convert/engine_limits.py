"""Holding a draft against what the chosen engine, and our own runtime, can run."""

from dataclasses import replace
from pathlib import Path

from ..formats.draft.spec import DraftSpec
from ..formats.errors import DFlashError, warn
from ..validate import ENGINES, Verdict, check_draft, verdict
from ..validate.findings import LLAMA_CPP, OURS
from .pairing import self_contained, shared
from .source import SourceDraft
from .target import PairedTarget

_BEST_FIRST = ("ok", "degraded", "refused")


def arrange_io(
    draft: SourceDraft, target: PairedTarget | None, engine: str, io: str | None
) -> SourceDraft:
    """`draft` with the tables that `io` asks for; else those that `engine` does best with."""
    if io is not None:
        return shared(draft, target) if io == "shared" else self_contained(draft, target)
    if target and draft.spec.own_embedding != draft.spec.own_head:
        both = replace(draft.spec, own_embedding=True, own_head=True)
        mixed, whole = _verdict(engine, draft.spec, target), _verdict(engine, both, target)
        if whole.status != "refused" and _harm(whole) < _harm(mixed):
            return self_contained(draft, target)
    return draft


def check_engine(
    draft: SourceDraft, target: PairedTarget | None, engine: str, allow_unsupported: bool
) -> None:
    """Stop if `engine` would refuse the draft, and warn if it would compute something else."""
    found = _verdict(engine, draft.spec, target)
    reasons = "; ".join(found.reasons)
    # Another GGUF of the same target may suit a fork, so its refusing this one stops nothing.
    only_the_target = engine != LLAMA_CPP and _verdict(engine, draft.spec, None).status != "refused"
    if found.status == "degraded":
        warn(f"{engine} will accept fewer tokens than this draft can give ({reasons})")
    elif found.status == "refused" and (allow_unsupported or only_the_target):
        warn(f"{engine} will refuse this {'pair' if only_the_target else 'file'}: {reasons}")
    elif found.status == "refused":
        others = [_verdict(name, draft.spec, target) for name in ENGINES if name != OURS]
        ways = [
            f"--dialect {other.engine}" + (" (with other maths)" if other.reasons else "")
            for other in sorted(others, key=_harm)
            if other.status != "refused"
        ]
        fix = f"Use {' or '.join([*ways, f'--allow-unsupported for `{OURS} run`'])}."
        raise DFlashError(draft.path, f"{engine} would refuse this draft: {reasons}", fix)


def check_written(path: Path, target: PairedTarget | None, engine: str) -> None:
    """Validate the new file. Its weights were checked on their way in."""
    base = target.gguf.path if target and target.gguf else None
    for finding in check_draft(path, base, header_only=True).findings:
        if finding.severity == "error" and finding.stops & {engine, OURS}:
            raise DFlashError(path, finding.message, finding.fix)
        if finding.severity != "info":
            warn(f"{finding.message} ({finding.code})")


def _verdict(engine: str, spec: DraftSpec, target: PairedTarget | None) -> Verdict:
    """Each engine's own dialect bears its name."""
    return verdict(engine, spec, engine, target.gguf if target else None)


def _harm(found: Verdict) -> tuple[int, int]:
    return _BEST_FIRST.index(found.status), len(found.reasons)
