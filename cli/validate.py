"""`dflash-gguf validate`."""

from itertools import groupby
from typing import TYPE_CHECKING, Any

import click

from ..formats.errors import printable
from .probe_report import show_probe
from .progress import progress_bar
from .terminal import console, print_json

if TYPE_CHECKING:
    from rich.console import Console

    from ..validate import Report

EXIT_FINDINGS = 1
_MOST_OF_ONE_RULE = 8
_STYLES = {
    "error": "bold red",
    "warning": "yellow",
    "info": "cyan",
    "refused": "red",
    "degraded": "yellow",
    "ok": "green",
}


def _explain(ctx: click.Context, _: click.Parameter, code: str | None) -> None:
    if code is not None:
        from ..validate.manual import explain
        from ..validate.rules import find_rules

        click.echo("\n\n".join(map(explain, find_rules(code))))
        ctx.exit()


@click.command("validate")
@click.argument("draft")
@click.option("--target", metavar="GGUF", help="Check the draft against this target.")
@click.option(
    "--engine",
    metavar="NAME",
    help="Fail if this engine refuses the draft: llama.cpp, ik, buun, lucebox or dflash-gguf.",
)
@click.option("--source", metavar="CHECKPOINT", help="Compare every setting and weight with this.")
@click.option("--probe", is_flag=True, help="Run the pair, and try the known slips.")
@click.option("--threads", type=int, metavar="N", help="CPU threads for --probe.")
@click.option("--select", multiple=True, metavar="RULES", help="Report only these: F001,P,...")
@click.option("--ignore", multiple=True, metavar="RULES", help="Do not report these.")
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@click.option("--header-only", is_flag=True, help="Read no weights.")
@click.option(
    "--context",
    type=click.IntRange(1),
    metavar="N",
    help="Tokens of context for the memory estimate.  [default: 4096]",
)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option(
    "--explain",
    metavar="CODE",
    is_eager=True,
    expose_value=False,
    callback=_explain,
    help="Describe a rule and exit.",
)
@click.pass_context
def command(ctx: click.Context, /, draft: str, as_json: bool, **options: Any) -> None:
    """Say whether DRAFT will work, in which engines, and if not, why.

    With --target, DRAFT may also be an ordinary small model.
    DRAFT and the target are GGUF files, or owner/repo/file.gguf on Hugging Face, of which only
    the header is fetched. The exit status is 1 if an error is found.
    """
    from ..runtime.validation import validate_draft

    with progress_bar("Probing") as progress:
        report = validate_draft(draft, progress=progress, **options)
    if as_json:
        print_json(report.to_dict())
    else:
        show_report(report, draft)
    ctx.exit(0 if report.ok else EXIT_FINDINGS)


def show_report(report: "Report", draft: str) -> None:
    """Print the findings, the verdicts, the memory and a summary."""
    from rich.text import Text

    out = console()
    out.print(printable(f"{draft}: {report.dialect} dialect, {report.io_mode} IO"), soft_wrap=True)
    _show_findings(out, report)
    _show_engines(out, report)
    _show_memory(out, report)
    if report.probe:
        show_probe(out, report.probe)
    counts = {s: sum(f.severity == s for f in report.findings) for s in ("error", "warning")}
    summary = ", ".join(f"{n} {word}{'' if n == 1 else 's'}" for word, n in counts.items())
    outcome = ("passed", _STYLES["ok"]) if report.ok else ("failed", _STYLES["error"])
    out.print(Text.assemble("\n", outcome, f": {summary}"))


def _show_findings(out: "Console", report: "Report") -> None:
    from rich.text import Text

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


def _show_engines(out: "Console", report: "Report") -> None:
    from rich.table import Table
    from rich.text import Text

    table = Table("Engine", "Verdict", "Revision", "Why", box=None, pad_edge=False)
    for name, verdict in report.verdicts.items():
        reasons = [*verdict.reasons[:3], *(["..."] if verdict.reasons[3:] else [])]
        why = "\n".join(map(printable, reasons)) or verdict.note or ""
        revision = verdict.revision.rpartition(" ")[2] if "/" in verdict.revision else ""
        table.add_row(name, Text(verdict.status, _STYLES[verdict.status]), revision, Text(why))
    out.print()
    out.print(table)


def _show_memory(out: "Console", report: "Report") -> None:
    from rich.table import Column, Table

    from ..validate.memory import format_bytes

    if memory := report.memory:
        title = f"Memory at {memory.context:,} tokens"
        table = Table(title, Column(justify="right"), box=None, pad_edge=False)
        for item, size in (memory.items | {"total, without compute buffers": memory.total}).items():
            table.add_row(item, format_bytes(size))
        out.print()
        out.print(table)
