"""Running the rules: all of them for a report, or those that guard our runtime."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from ..formats.errors import DFlashError, StrPath
from ..formats.hub.remote import header_reader
from ..formats.hub.resolve import find_gguf
from ..formats.target.file import TargetFile, read_target
from ..formats.target.head import HeadFile
from .engines import require_engine
from .findings import OURS, fill_fix
from .kinds import DFlashDraft, Draft, own_head, read_any_draft
from .kinds.base import Scope, TryLoading
from .memory import DEFAULT_CONTEXT, estimate_memory
from .report import Report
from .rules import RULES, find_rules
from .rules.target import TrialLoad
from .swap import noticing_a_swap


def check_draft(
    draft: StrPath,
    target: StrPath | None = None,
    *,
    engine: str | Iterable[str] | None = None,
    source: StrPath | None = None,
    select: str | Iterable[str] = (),
    ignore: str | Iterable[str] = (),
    strict: bool = False,
    header_only: bool = False,
    context: int | None = None,
    try_loading: TryLoading | None = None,
) -> Report:
    """Check a draft GGUF, with its target and against its checkpoint if those are given.

    Either file may be on the hub, and then only its header is fetched. `engine` makes a refusal by
    those engines an error. `select` and `ignore` take codes, prefixes or names of rules.
    `header_only` reads no weights. `context` is the length for the memory estimate.
    """
    codes, engines = selected_codes(select, ignore), named_engines(engine)
    if context is not None and context < 1:
        raise DFlashError("context", f"it is {context}", "Give a positive number of tokens.")
    with noticing_a_swap(draft, target):
        target = target and find_gguf(target)
        draft = find_gguf(draft, draft=True, target=target)
        target_file = None if target is None else read_target(target, header_reader(target))
        read = header_reader(draft)
        # The other kinds are drafts only beside a target, and have no checkpoint to compare with.
        if target_file and source is None:
            opened = read_any_draft(draft, read, target_file)
        else:
            opened = DFlashDraft.read(read(Path(draft)), read)

    def trial(
        model: TargetFile, layers: Sequence[int], head: HeadFile | None = None
    ) -> TrialLoad | None:
        usable = model.header.local and not header_only and (not head or head.header.local)
        return try_loading(model, layers, head) if try_loading and usable else None

    checked = opened.check(Scope(target_file, source, engines, header_only, trial))
    memory = None
    if target_file and checked.sized:
        context = context or min(DEFAULT_CONTEXT, target_file.context_length)
        seen = context if opened.sees_whole_text else min(context, DEFAULT_CONTEXT)
        memory = estimate_memory(opened.memory(seen), target_file, context)
    names = _names(draft=draft, target=target, source=source)
    report = Report(
        checked.dialect, checked.io_mode, checked.verdicts, memory, strict, codes, names
    )
    return report.with_findings(checked.findings)


def has_own_head(name: StrPath) -> bool:
    """Whether `name` is a model with an MTP head that can run."""
    with suppress(DFlashError):
        gguf = find_gguf(name, draft=True)
        return own_head(read_target(gguf, header_reader(gguf))) is not None
    return False


def selected_codes(select: str | Iterable[str], ignore: str | Iterable[str]) -> frozenset[str]:
    """The codes of the rules to report."""
    codes = frozenset(rule.code for rule in find_rules(select) or RULES.values())
    return codes - {rule.code for rule in find_rules(ignore)}


def named_engines(engine: str | Iterable[str] | None) -> list[str]:
    """Each once. An unknown one is an error."""
    engines = list(dict.fromkeys([engine] if isinstance(engine, str) else engine or ()))
    for name in engines:
        require_engine(name)
    return engines


def require_runnable(draft: Draft, target: TargetFile) -> None:
    """Raise for the first thing that would stop or crash our runtime."""
    path = draft.file.path
    for finding in draft.quick_check(target):
        if OURS in finding.stops:
            fix = fill_fix(finding.fix, _names(draft=path, target=target.path))
            raise DFlashError(path, f"{finding.message} ({finding.code})", f"{fix}.")


def _names(**paths: StrPath | None) -> dict[str, str]:
    return {name: os.fspath(path) for name, path in paths.items() if path is not None}
