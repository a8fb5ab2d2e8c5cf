"""The part of a model card that lists its files, in Markdown."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path, PureWindowsPath

from rich.filesize import decimal

from ..convert.launch import ANY_TARGET, engine_command, own_command
from ..formats.errors import printable
from ..formats.files import user_path
from ..formats.gguf.header import Header
from ..formats.hub.model_ref import ModelRef
from ..formats.hub.remote import header_reader
from ..formats.hub.resolve import find_gguf, origin_of
from ..formats.target.file import read_splits, read_target
from ..validate import ENGINES, Report
from ..validate.findings import OURS
from ..validate.kinds import DFlashDraft, Draft, read_any_draft
from ..validate.probe_summary import DraftComparison
from .probe_report import change_text


@dataclass(frozen=True)
class _Names:
    """What a card's reader knows the target as: in prose, as a file, and for our `--target`."""

    published: str = ""
    file: str = ANY_TARGET
    ours: str = ANY_TARGET

    @staticmethod
    def of(target: str, given: str, is_listed: bool) -> "_Names":
        """A target `is_listed` among the card's files if its draft is the head inside it."""
        gguf = find_gguf(target)
        file = Path(gguf).name
        if ref := ModelRef.parse(given):
            on_hub = ref.id + (f":{ref.tag}" if ref.tag else "")
            return _Names(on_hub, file, on_hub)
        on_hub, commit = origin_of(user_path(given))
        if commit:
            return _Names(on_hub, file, on_hub)
        # The publisher may have renamed the file, but its header keeps the model's name.
        name = read_target(gguf, header_reader(gguf)).name or ""
        stem = "-".join(re.findall(r"[\w.+]+", PureWindowsPath(name).name))
        if not is_listed and stem.lower() not in file.lower():
            file = f"{stem}.gguf"
        return _Names(file.removesuffix(".gguf"), file, file)


def model_card(
    drafts: Sequence[tuple[str, Report]],
    target: str | None,
    given_target: str | None,
    asked_engines: Sequence[str],
    comparison: DraftComparison | None,
) -> str:
    """A table of `drafts`, then the commands that run them. No folder of the publisher's shows.

    `target` is the GGUF that `given_target` led to.
    """
    ggufs = [find_gguf(name, draft=True, target=target) for name, _ in drafts]
    opened = [read_any_draft(name, header_reader(name)) for name in ggufs]
    headers = [
        read_splits(draft.file.header, header_reader(name))
        for name, draft in zip(ggufs, opened, strict=True)
    ]
    reports = [report for _, report in drafts]
    names = _Names()
    if target and given_target:
        names = _Names.of(target, given_target, is_listed=find_gguf(target) in ggufs)
    wanted = {OURS, *asked_engines, *(report.dialect for report in reports)}
    for draft, report in zip(opened, reports, strict=True):
        if not isinstance(draft, DFlashDraft):
            # It has no dialect, so it is for every engine that runs it.
            wanted |= _runs_in(report)
    engines = [name for name in ENGINES if name in wanted]
    acceptance, method = _acceptance(drafts, comparison)
    header = ["File", "Size", "Checks", *engines, *["Tokens a round"] * bool(method), "SHA-256"]
    rows = [
        [
            _code(draft.file.path.name),
            decimal(sum(header.file_size for header in splits)),
            "passed" if report.ok else f"failed: {_codes(report)}",
            *(report.engines.get(engine, "not checked") for engine in engines),
            *[figure] * bool(method),
            " ".join(map(_checksum, splits)),
        ]
        for draft, splits, report, figure in zip(opened, headers, reports, acceptance, strict=True)
    ]
    table = "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
    revisions = ", ".join(ENGINES[name].revision for name in engines if name != OURS)
    against = f" against {_code(names.published)}" if target else ""
    for_engines = f", for {revisions}" if revisions else ""
    checked = f"Checked by dflash-gguf {version('dflash-gguf')}{against}{for_engines}."
    commands = "\n".join(map(printable, _commands(opened, reports, names)))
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


def _commands(drafts: list[Draft], reports: list[Report], target: _Names) -> Iterator[str]:
    """Each file in the engine of its dialect, or else in ours; and in ours at least once."""
    by_engine: dict[str, list[str]] = {}
    for draft, report in zip(drafts, reports, strict=True):
        runs_in = _runs_in(report)
        name, native = draft.file.path.name, report.dialect in runs_in
        if native and isinstance(draft, DFlashDraft):
            line = engine_command(draft.file, target.file, name)
            by_engine.setdefault(report.dialect, []).append(line)
        if OURS in runs_in and not (native and OURS in by_engine):
            by_engine.setdefault(OURS, []).append(own_command(target.ours, name))
    for engine, lines in sorted(by_engine.items(), key=lambda item: item[0] == OURS):
        yield f"# {engine}"
        yield from lines


def _runs_in(report: Report) -> set[str]:
    return {name for name, status in report.engines.items() if status != "refused"}


def _codes(report: Report) -> str:
    return ", ".join(dict.fromkeys(finding.code for finding in report.failures))


def _checksum(header: Header) -> str:
    if not header.local:
        return "not downloaded"
    with header.path.open("rb") as opened:
        return f"`{hashlib.file_digest(opened, 'sha256').hexdigest()}`"


def _code(name: str) -> str:
    """A name, which must not end its cell or become markup."""
    if re.fullmatch(r"[\w.+/:-]+", name):
        return f"`{name}`"
    return re.sub(r"[!-/:-@\[-`{-~]", r"\\\g<0>", printable(name))
