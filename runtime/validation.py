"""The public `validate_draft`: the static rules and, if asked for, the live probe."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..formats.errors import DFlashError, StrPath, warn
from ..formats.install import has_runtime, require_runtime
from ..formats.target.file import TargetFile
from ..formats.target.head import HeadFile
from ..validate import Report, check_draft
from ..validate.checks import has_own_head, named_engines, selected_codes
from ..validate.findings import OURS, EngineName
from ..validate.probe_summary import DraftComparison
from ..validate.rules.probe import BELOW_FLOOR, check_floor
from ..validate.rules.target import TrialLoad
from .checks import check_number
from .options import MAX_WIDTH, Progress


@dataclass(frozen=True, kw_only=True)
class ValidationOptions:
    """The flags of `dflash-gguf validate` that apply to each of its drafts."""

    engine: Sequence[str]
    source: StrPath | None
    select: str | Sequence[str]
    ignore: str | Sequence[str]
    strict: bool
    header_only: bool
    context: int | None
    probe: bool
    min_tokens_per_round: float | None
    threads: int | None

    def check(self, target: StrPath | None) -> None:
        """Refuse what is wrong with them, before any file is read."""
        probe, floor = self.probe, self.min_tokens_per_round
        codes = selected_codes(self.select, self.ignore)
        named_engines(self.engine)
        if probe and target is None:
            raise DFlashError("--probe", "it runs the draft with its target", "Give --target.")
        if probe and self.header_only:
            raise DFlashError("--probe", "it has to read the weights", "Leave out --header-only.")
        if probe:
            require_runtime("--probe")
        if floor is not None:
            check_number("--min-tokens-per-round", floor, 1, MAX_WIDTH)
            if not probe:
                raise DFlashError(
                    "--min-tokens-per-round", "only a probe measures it", "Add --probe."
                )
            if BELOW_FLOOR.code not in codes:
                cause = f"--select or --ignore hides its rule, {BELOW_FLOOR.code}"
                raise DFlashError("--min-tokens-per-round", cause, "Let that rule through.")


def validate_draft(
    draft: StrPath,
    target: StrPath | None = None,
    *,
    engine: EngineName | Iterable[EngineName] | None = None,
    source: StrPath | None = None,
    select: str | Iterable[str] = (),
    ignore: str | Iterable[str] = (),
    strict: bool = False,
    header_only: bool = False,
    context: int | None = None,
    probe: bool = False,
    min_tokens_per_round: float | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Report:
    """Check a draft GGUF. The options are those of `dflash-gguf validate`.

    Unless `header_only`, libllama tries a local target in a child process. Only `probe` loads it
    here, or downloads more of a file on the hub than its header.
    It runs the pair on `threads` threads, and calls `progress` with the steps done and their total.
    """
    options = ValidationOptions(
        engine=named_engines(engine),
        source=source,
        select=select if isinstance(select, str) else list(select),
        ignore=ignore if isinstance(ignore, str) else list(ignore),
        strict=strict,
        header_only=header_only,
        context=context,
        probe=probe,
        min_tokens_per_round=min_tokens_per_round,
        threads=threads,
    )
    target = implied_target([draft], target, source)
    options.check(target)
    [report], _ = validate_drafts([draft], target, options, progress or (lambda *_: None))
    return report


def validate_drafts(
    drafts: Sequence[StrPath],
    target: StrPath | None,
    options: ValidationOptions,
    progress: Progress,
) -> tuple[list[Report], DraftComparison | None]:
    """A report for each draft and, if several were probed, how they compare."""
    reports = [
        check_draft(
            draft,
            target,
            engine=options.engine,
            source=options.source,
            select=options.select,
            ignore=options.ignore,
            strict=options.strict,
            header_only=options.header_only,
            context=options.context,
            try_loading=_try_loading,
        )
        for draft in drafts
    ]
    if not options.probe or target is None:
        return reports, None
    from .loading.load import open_pair
    from .measure.comparison import compare_drafts
    from .measure.probe import open_answers, probe_draft

    files = {}
    for index, (draft, report) in enumerate(zip(drafts, reports, strict=True)):
        if report.engines[OURS] == "refused" and not report.ok:
            warn(f"{draft}: the probe was left out, as this pair cannot run")
            continue
        target_file, file = open_pair(target, draft)
        assert file
        files[index] = file
    if not files:
        return reports, None
    answers = open_answers(target_file, list(files.values()), options.threads, progress)
    for index, file in files.items():
        summary, findings = probe_draft(file, answers, progress)
        probed = reports[index].with_probe(summary, findings)
        reports[index] = probed.with_findings(check_floor(summary, options.min_tokens_per_round))
    named = [(os.fspath(drafts[index]), file) for index, file in files.items()]
    return reports, compare_drafts(named, answers, progress) if len(named) > 1 else None


def implied_target(
    drafts: Sequence[StrPath], target: StrPath | None, source: StrPath | None
) -> StrPath | None:
    """A model with an MTP head inside it is its own target."""
    is_alone = target is None and source is None and len(drafts) == 1
    return drafts[0] if is_alone and has_own_head(drafts[0]) else target


def _try_loading(
    target: TargetFile, layers: Sequence[int], head: HeadFile | None = None
) -> TrialLoad | None:
    if not has_runtime():
        return None
    from .target.trial_load import try_loading

    return try_loading(target, layers, head=head)
