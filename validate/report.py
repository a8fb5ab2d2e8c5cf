"""`Report`: all that one validation found."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from .engines import Verdict, with_findings
from .findings import Finding, Status, fill_fix
from .memory import MemoryEstimate
from .probe_summary import ProbeSummary
from .rules.pair import IoMode

# In place of a dialect, for an ordinary model as the draft.
SMALL_MODEL = "small-model"
_ORDER = ("error", "warning", "info")


@dataclass(frozen=True)
class Report:
    """Findings, worst first, and each engine's verdict. Filters do not change the verdicts."""

    dialect: str
    io_mode: IoMode
    verdicts: Mapping[str, Verdict]
    memory: MemoryEstimate | None
    strict: bool
    _codes: frozenset[str] = field(repr=False)
    _names: Mapping[str, str] = field(repr=False)
    findings: tuple[Finding, ...] = ()
    probe: ProbeSummary | None = None

    @property
    def ok(self) -> bool:
        """Whether there is no error, and under `strict` no warning."""
        return not self.failures

    @property
    def failures(self) -> tuple[Finding, ...]:
        """The findings that make the report fail."""
        failing = _ORDER[: 2 if self.strict else 1]
        return tuple(finding for finding in self.findings if finding.severity in failing)

    @property
    def engines(self) -> dict[str, Status]:
        """Each engine's name, to `ok`, `degraded` or `refused`."""
        return {name: verdict.status for name, verdict in self.verdicts.items()}

    def with_findings(self, findings: Iterable[Finding]) -> Self:
        """A report with those of `findings` that are selected, the files named in their fixes."""
        added = (
            replace(finding, fix=fill_fix(finding.fix, self._names))
            for finding in findings
            if finding.code in self._codes
        )
        merged = sorted((*self.findings, *added), key=lambda f: (_ORDER.index(f.severity), f.code))
        return replace(self, findings=tuple(merged))

    def with_probe(self, probe: ProbeSummary, findings: Sequence[Finding]) -> Self:
        """A report with what a live run showed, which bears on every engine."""
        verdicts = {name: with_findings(old, findings) for name, old in self.verdicts.items()}
        return replace(self.with_findings(findings), verdicts=verdicts, probe=probe)

    def to_dict(self) -> dict[str, Any]:
        """What `validate --json` prints."""
        return {
            "ok": self.ok,
            "dialect": self.dialect,
            "io_mode": self.io_mode,
            "findings": [
                {"code": f.code, "severity": f.severity, "message": f.message, "fix": f.fix}
                for f in self.findings
            ],
            "engines": self.engines,
            "engine_details": {
                name: {"revision": verdict.revision, "reasons": list(verdict.reasons)}
                for name, verdict in self.verdicts.items()
            },
            "memory": self.memory and {"context": self.memory.context, "bytes": self.memory.items},
            "probe": self.probe and asdict(self.probe),
        }
