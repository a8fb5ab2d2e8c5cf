"""The public `validate_draft`: the static rules and, if asked for, the live probe."""

from collections.abc import Callable, Iterable

from .. import validate
from ..formats.errors import DFlashError, StrPath, warn
from ..validate.findings import OURS
from .target.trial_load import try_loading


def validate_draft(
    draft: StrPath,
    target: StrPath | None = None,
    *,
    engine: str | None = None,
    source: StrPath | None = None,
    select: str | Iterable[str] = (),
    ignore: str | Iterable[str] = (),
    strict: bool = False,
    header_only: bool = False,
    context: int | None = None,
    probe: bool = False,
    threads: int | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> validate.Report:
    """Check a draft GGUF. The options are those of `dflash-gguf validate`.

    Unless `header_only`, libllama tries a local target in a child process. Only `probe` loads it
    here, or downloads more of an `owner/repo/file.gguf` than its header.
    It runs the pair on `threads` threads, and calls `progress` with the steps done and their total.
    """
    if probe and target is None:
        raise DFlashError("--probe", "it runs the draft with its target", "Give --target.")
    if probe and header_only:
        raise DFlashError("--probe", "it has to read the weights", "Leave out --header-only.")
    report = validate.validate_draft(
        draft,
        target,
        engine=engine,
        source=source,
        select=select,
        ignore=ignore,
        strict=strict,
        header_only=header_only,
        context=context,
        try_loading=try_loading,
    )
    if not probe or target is None:
        return report
    if report.engines[OURS] == "refused" and not report.ok:
        warn(f"{draft}: the probe was left out, as this pair cannot run")
        return report
    from .measure.probe import probe_pair

    summary, findings = probe_pair(draft, target, threads, progress)
    return report.with_probe(summary, findings)
