"""E: the verdict of the engine named by `--engine`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from ...formats.draft.file import DraftFile
from ...formats.target.file import TargetFile
from ..engines import ENGINES, Verdict, verdict
from ..findings import Finding, Rule

REFUSED = Rule(
    "E001",
    "engine-refuses",
    "error",
    "An engine named by `--engine` does not load this draft, or stops when it runs it.",
    "Mend the other findings, rewrite the file in that engine's dialect, or use another engine",
)
DEGRADED = Rule(
    "E002",
    "engine-departs",
    "warning",
    "An engine named by `--engine` runs this draft, but computes something else than it was "
    "trained for. The text stays right, and fewer tokens are accepted.",
    "Use an engine whose verdict is ok",
)


def check(
    engine: str, verdicts: Mapping[str, Verdict], draft: DraftFile | None, target: TargetFile | None
) -> Iterator[Finding]:
    """Turn `engine`'s verdict into a finding whose fix is the way out that exists."""
    own = verdicts[engine]
    if own.status == "ok":
        return
    rule, verb = (REFUSED, "refuses") if own.status == "refused" else (DEGRADED, "degrades")
    more = f"; and {len(own.reasons) - 3} more" if len(own.reasons) > 3 else ""
    finding = rule.finding(f"{engine} {verb} the draft: {'; '.join(own.reasons[:3])}{more}")
    dialects = ENGINES[engine].dialects
    if (
        dialects
        and draft
        and draft.sized
        and draft.dialect not in dialects
        and verdict(engine, draft.spec, dialects[0], target).status != "refused"
    ):
        command = f"dflash-gguf convert {{draft}} --target {{target}} --dialect {dialects[0]}"
        yield replace(finding, fix=f"Rewrite it: `{command} -o NEW.gguf`")
    elif exact := [name for name, other in verdicts.items() if other.status == "ok"]:
        yield replace(finding, fix=f"Run it in {' or '.join(exact)}")
    else:
        yield finding
