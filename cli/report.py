"""A `Report` in the terminal."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ..formats.draft.dialects import DIALECTS
from ..formats.errors import printable
from ..validate import Report
from ..validate.findings import Severity
from ..validate.memory import format_bytes
from .probe_report import probe_headline, show_probe
from .terminal import console

_MOST_OF_ONE_RULE = 8
_COUNTED: tuple[Severity, ...] = ("error", "warning")
_STYLES = {
    "error": "bold red",
    "warning": "yellow",
    "info": "cyan",
    "refused": "red",
    "degraded": "yellow",
    "ok": "green",
}


def show_report(report: Report, draft: str, *, audited: bool) -> None:
    """The findings, the verdicts, the memory and a summary. `audited` means with `--source`."""
    out = console()
    _show_findings(out, report, draft)
    _show_engines(out, report)
    _show_memory(out, report)
    if report.probe:
        show_probe(out, report.probe)
    show_outcome([report], audited=audited)


def show_briefly(report: Report, draft: str) -> None:
    """One of several drafts."""
    out = console()
    _show_findings(out, report, draft)
    verdicts = (Text.assemble(f"{n} ", (s, _STYLES[s])) for n, s in report.engines.items())
    out.print(Text.assemble("\n", Text(", ").join(verdicts)), soft_wrap=True)
    if report.probe:
        out.print(probe_headline(report.probe), soft_wrap=True)
    out.print()


def show_outcome(reports: Sequence[Report], *, audited: bool) -> None:
    """What a pass leaves open, and the last line."""
    out, passed = console(), all(report.ok for report in reports)
    out.print()
    if passed and not audited and any(report.dialect in DIALECTS for report in reports):
        out.print("Only --source can see a setting or weight that differs from the checkpoint's.")
    if passed and not all(report.probe for report in reports):
        out.print("Only --probe can see how well it guesses, or a wrong layer, RoPE or mask token.")
    counts = Counter(finding.severity for report in reports for finding in report.findings)
    summary = ", ".join(f"{counts[s]} {s}{'s' * (counts[s] != 1)}" for s in _COUNTED)
    outcome = ("passed", _STYLES["ok"]) if passed else ("failed", _STYLES["error"])
    out.print(Text.assemble(outcome, f": {summary}"))


def _show_findings(out: Console, report: Report, draft: str) -> None:
    out.print(printable(f"{draft}: {report.dialect} dialect, {report.io_mode} IO"), soft_wrap=True)

    # Lines are not wrapped, so that a fix can be pasted.
    for (code, severity, fix), group in groupby(
        report.findings, lambda f: (f.code, f.severity, f.fix)
    ):
        messages = [finding.message for finding in group]
        if (rest := len(messages) - _MOST_OF_ONE_RULE) > 1:
            messages[_MOST_OF_ONE_RULE:] = [f"and {rest} more, which --json lists"]
        out.print()
        for message in messages:
            label = (f"{severity} {code} ", _STYLES[severity])
            out.print(Text.assemble(label, printable(message)), soft_wrap=True)
        if severity != "info":
            out.print(f"  fix: {printable(fix)}", soft_wrap=True)


def _show_engines(out: Console, report: Report) -> None:
    table = Table("Engine", "Verdict", "Revision", "Why", box=None, pad_edge=False)
    for name, verdict in report.verdicts.items():
        reasons = [*verdict.reasons[:3], *(["..."] if verdict.reasons[3:] else [])]
        why = "\n".join(map(printable, reasons)) or verdict.note or ""
        revision = verdict.revision.rpartition(" ")[2] if "/" in verdict.revision else ""
        table.add_row(name, Text(verdict.status, _STYLES[verdict.status]), revision, Text(why))
    out.print()
    out.print(table)


def _show_memory(out: Console, report: Report) -> None:
    if memory := report.memory:
        title = f"Memory at {memory.context:,} tokens"
        table = Table(title, Column(justify="right"), box=None, pad_edge=False)
        for item, size in (memory.items | {"total, without compute buffers": memory.total}).items():
            table.add_row(item, format_bytes(size))
        out.print()
        out.print(table)
