"""The part of a model card that lists its files, in Markdown."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path

from rich.filesize import decimal

from ..convert.launch import ANY_TARGET, engine_command, own_command
from ..formats.errors import printable
from ..formats.gguf.header import Header
from ..formats.hub.remote import header_reader
from ..formats.hub.resolve import find_gguf
from ..validate import ENGINES, Report
from ..validate.findings import OURS
from ..validate.kinds import DFlashDraft, Draft, read_any_draft
from ..validate.probe_summary import DraftComparison
from .probe_report import change_text


def model_card(
    drafts: Sequence[tuple[str, Report]], target: str | None, comparison: DraftComparison | None
) -> str:
    """A table of `drafts`, then the commands that run them. No folder of the publisher's shows."""
    ggufs = [find_gguf(name, draft=True, target=target) for name, _ in drafts]
    opened = [read_any_draft(name, header_reader(name)) for name in ggufs]
    reports = [report for _, report in drafts]
    target_name = Path(find_gguf(target)).name if target else ANY_TARGET
    acceptance, method = _acceptance(drafts, comparison)
    header = ["File", "Size", "Checks", *ENGINES, *["Tokens a round"] * bool(method), "SHA-256"]
    rows = [
        [
            _code(draft.file.path.name),
            decimal(draft.file.header.file_size),
            "passed" if report.ok else f"failed: {_codes(report)}",
            *(report.engines.get(engine, "not checked") for engine in ENGINES),
            *[figure] * bool(method),
            _checksum(draft.file.header),
        ]
        for draft, report, figure in zip(opened, reports, acceptance, strict=True)
    ]
    table = "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
    revisions = ", ".join(engine.revision for name, engine in ENGINES.items() if name != OURS)
    against = f" against {_code(target_name)}" if target else ""
    checked = f"Checked by dflash-gguf {version('dflash-gguf')}{against}, for {revisions}."
    commands = "\n".join(map(printable, _commands(opened, reports, target_name)))
    parts = [table, f"{checked} {method}".strip(), commands and f"```sh\n{commands}\n```"]
    return "\n\n".join(filter(None, parts))


def _acceptance(
    drafts: Sequence[tuple[str, Report]], comparison: DraftComparison | None
) -> tuple[list[str], str]:
    """A cell for each draft and a sentence on the method, which is empty if nothing was probed."""
    cells: dict[str, str] = {}
    method = ""
    if comparison:
        for place, standing in enumerate(comparison.drafts):
            against = f" ({change_text(standing)})" if place else ""
            cells.setdefault(standing.draft, f"{standing.tokens_per_round:.2f}{against}")
        method = (
            f"Tokens a round are greedy, on the same {comparison.answers} answers, with the change "
            f"against {_code(Path(comparison.drafts[0].draft).name)} and its paired 95% interval."
        )
    else:
        for name, report in drafts:
            if report.probe:
                cells[name] = f"{report.probe.tokens_per_round:.2f}"
                method = f"Tokens a round are greedy, on {report.probe.prompts} prompts."
    return [cells.get(name, "") for name, _ in drafts], method


def _commands(drafts: list[Draft], reports: list[Report], target: str) -> Iterator[str]:
    """Each file in the engine of its dialect, or else in ours; and in ours at least once."""
    by_engine: dict[str, list[str]] = {}
    for draft, report in zip(drafts, reports, strict=True):
        runs_in = {name for name, status in report.engines.items() if status != "refused"}
        name, native = draft.file.path.name, report.dialect in runs_in
        if native and isinstance(draft, DFlashDraft):
            line = engine_command(draft.file, target, name)
            by_engine.setdefault(report.dialect, []).append(line)
        if OURS in runs_in and not (native and OURS in by_engine):
            by_engine.setdefault(OURS, []).append(own_command(target, name))
    for engine, lines in sorted(by_engine.items(), key=lambda item: item[0] == OURS):
        yield f"# {engine}"
        yield from lines


def _codes(report: Report) -> str:
    return ", ".join(dict.fromkeys(finding.code for finding in report.failures))


def _checksum(header: Header) -> str:
    if not header.local:
        return "not downloaded"
    with header.path.open("rb") as opened:
        return f"`{hashlib.file_digest(opened, 'sha256').hexdigest()}`"


def _code(name: str) -> str:
    """A file's name, which must not end its cell or become markup."""
    if re.fullmatch(r"[\w.+-]+", name):
        return f"`{name}`"
    return re.sub(r"[!-/:-@\[-`{-~]", r"\\\g<0>", printable(name))
