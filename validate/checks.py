"""Running the rules: all of them for a report, or those that guard our runtime."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence

from ..formats.draft_file import DraftFile, read_draft
from ..formats.errors import DFlashError, StrPath
from ..formats.hub import find_gguf
from ..formats.proposer_file import ProposerFile, read_proposer
from ..formats.remote import header_reader
from ..formats.spec import DraftSpec
from ..formats.swap import noticing_a_swap
from ..formats.target_file import TargetFile, read_target
from .engines import ENGINES, Verdict, file_verdict, require_engine, small_model_verdict
from .findings import OURS, Finding, fill_fix
from .memory import estimate_memory
from .report import SMALL_MODEL, Report
from .rules import RULES, contract, file, find_rules, pair, small_model
from .rules import engine as engine_rules
from .rules import source as source_rules
from .rules import target as target_rules
from .rules.target import TrialLoad


def validate_draft(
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
    try_loading: Callable[[TargetFile, Sequence[int]], TrialLoad | None] | None = None,
) -> Report:
    """Check a draft GGUF, with its target and against its checkpoint if those are given.

    Either file may be on the hub, and then only its header is fetched. `engine` makes a refusal by
    those engines an error. `select` and `ignore` take codes, prefixes or names of rules.
    `header_only` reads no weights. `context` is the length for the memory estimate.
    `try_loading` asks libllama about a target, and about capturing some of its layers.
    """
    codes, engines = selected_codes(select, ignore), named_engines(engine)
    if context is not None and context < 1:
        raise DFlashError("context", f"it is {context}", "Give a positive number of tokens.")
    with noticing_a_swap(draft, target):
        draft, target = find_gguf(draft, draft=True), target and find_gguf(target)
        read = header_reader(draft)
        # An ordinary model is a draft only beside a target, and has no checkpoint to compare with.
        either = target is not None and source is None
        draft_file = read_proposer(draft, read) if either else read_draft(read(draft))
        target_file = None if target is None else read_target(target, header_reader(target))

    def trial(model: TargetFile, layers: Sequence[int] = ()) -> TrialLoad | None:
        usable = model.header.local and not header_only
        return try_loading(model, layers) if try_loading and usable else None

    names = _names(draft=draft, target=target, source=source)
    if isinstance(draft_file, TargetFile):
        assert target_file
        findings, verdicts = _check_small_model(draft_file, target_file, engines, trial)
        estimate = estimate_memory(draft_file, target_file, context)
        report = Report(SMALL_MODEL, "self-contained", verdicts, estimate, strict, codes, names)
        return report.with_findings(findings)

    weights = draft_file.header.local and not header_only
    findings = list(_check_headers(draft_file, target_file, d2t=weights))
    if weights:
        findings += file.check_weights(draft_file)
    if target_file:
        findings += pair.check_fingerprint(draft_file, target_file, not header_only)
        layers = _capturable(draft_file.spec, target_file.layer_count)
        findings += target_rules.check(target_file, trial(target_file, layers))
    if source is not None and draft_file.sized:
        findings += source_rules.check(draft_file, target_file, source, weights)
    verdicts = {name: file_verdict(name, draft_file, target_file, findings) for name in ENGINES}
    for name in engines:
        findings += engine_rules.check(name, verdicts, draft_file, target_file)

    memory = None
    if target_file and draft_file.sized:
        memory = estimate_memory(draft_file, target_file, context)
    io_mode = pair.io_mode(draft_file, target_file)
    report = Report(draft_file.dialect, io_mode, verdicts, memory, strict, codes, names)
    return report.with_findings(pair.naming_the_target(f, draft_file) for f in findings)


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


def require_runnable(draft: ProposerFile, target: TargetFile | None) -> None:
    """Raise for the first thing that would stop or crash our runtime. Reads only `d2t`."""
    if isinstance(draft, TargetFile):
        assert target
        findings = small_model.check(draft, target)
    else:
        findings = (pair.naming_the_target(f, draft) for f in _check_headers(draft, target, True))
    for finding in findings:
        if OURS in finding.stops:
            names = _names(draft=draft.path, target=target.path if target else None)
            fix = fill_fix(finding.fix, names)
            raise DFlashError(draft.path, f"{finding.message} ({finding.code})", f"{fix}.")


def _check_small_model(
    draft: TargetFile,
    target: TargetFile,
    engines: list[str],
    trial: Callable[[TargetFile], TrialLoad | None],
) -> tuple[list[Finding], dict[str, Verdict]]:
    findings = [
        *small_model.check(draft, target),
        *target_rules.check(target, trial(target)),
        *target_rules.check(draft, trial(draft), role="draft"),
    ]
    verdicts = {name: small_model_verdict(name, draft, target, findings) for name in ENGINES}
    for name in engines:
        findings += engine_rules.check(name, verdicts, None, target)
    return findings, verdicts


def _capturable(spec: DraftSpec, depth: int) -> list[int]:
    """What the draft would capture, less the layers that P005 has found not to exist."""
    pairs = zip(spec.target_layer_ids, spec.taps(depth), strict=True)
    return [tap for layer, tap in pairs if -1 <= layer < depth]


def _names(**paths: StrPath | None) -> dict[str, str]:
    return {name: os.fspath(path) for name, path in paths.items() if path is not None}


def _check_headers(draft: DraftFile, target: TargetFile | None, d2t: bool) -> Iterator[Finding]:
    for fault in draft.faults:
        yield contract.describe(draft, fault) or file.describe(fault)
    if not draft.sized:
        return
    yield from file.check_header(draft)
    yield from contract.check(draft)
    if target:
        yield from pair.check(draft, target)
    yield from pair.check_layer_list(draft, target)
    if d2t:
        yield from file.check_d2t(draft, target.vocab_size if target else draft.spec.vocab_size)
