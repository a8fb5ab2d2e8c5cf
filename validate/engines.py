"""What each engine does with a draft: runs it, runs it with other maths, or refuses it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from ..formats.draft.file import DraftFile
from ..formats.draft.spec import DraftSpec
from ..formats.errors import DFlashError
from ..formats.target.file import TargetFile
from ..formats.target.head import HeadFile
from .features import FEATURES
from .findings import BUUN, IK, LLAMA_CPP, LUCEBOX, OURS, Finding, Reason, Status
from .targets import model_reasons, target_reasons, type_reasons


@dataclass(frozen=True)
class EngineRevision:
    """An engine at the revision whose source was read."""

    revision: str
    dialects: tuple[str, ...] | None
    # Limits that hold for every draft, and so do not count against any.
    note: str | None = None


_LAST_512 = "by default the draft sees only the last 512 tokens"
ENGINES = {
    LLAMA_CPP: EngineRevision("ggml-org/llama.cpp f5e6915c2", ("llama.cpp",)),
    IK: EngineRevision("ikawrakow/ik_llama.cpp 8337e4cd", ("ik", "buun"), _LAST_512),
    BUUN: EngineRevision("spiritbuun/buun-llama-cpp 1c478819", ("buun", "ik"), _LAST_512),
    LUCEBOX: EngineRevision(
        "Luce-Org/lucebox 62880e20",
        ("lucebox", "ik", "buun"),
        "by default the draft sees only the last 4096 tokens",
    ),
    OURS: EngineRevision("this release", None),
}
# Those whose handling of MTP and EAGLE-3 heads was read.
HEAD_ENGINES = (LLAMA_CPP, OURS)


@dataclass(frozen=True)
class Verdict:
    """`reasons` are those behind `status`: refusals if there are any, else departures."""

    engine: str
    revision: str
    status: Status
    reasons: tuple[str, ...]
    note: str | None = None


_OTHER_ENDS = "the draft and the target add different tokens around a prompt"
# ik's pull requests that taught it llama.cpp's dialect, by the variant that each reads.
_IK_PULL_REQUESTS = {"dflash": 2370, "dflash2": 2345}


def require_engine(engine: str) -> None:
    """Refuse a name that is no engine's."""
    if engine not in ENGINES:
        raise DFlashError(engine, "no such engine", f"Choose one of {', '.join(ENGINES)}.")


def verdict(
    engine: str, spec: DraftSpec, dialect: str, target: TargetFile | None = None
) -> Verdict:
    """What `engine` does with a sound file that we wrote from `spec` in `dialect`."""
    return _conclude(engine, _spec_reasons(engine, spec, dialect, target))


def file_verdict(
    engine: str, draft: DraftFile, target: TargetFile | None, findings: Iterable[Finding]
) -> Verdict:
    """What `engine` does with this very file, faults and all."""
    reasons: list[Reason] = []
    if draft.sized:
        reasons += _spec_reasons(engine, draft.spec, draft.dialect, target)
        reasons += _file_reasons(engine, draft, target)
    return _conclude(engine, [*reasons, *_finding_reasons(engine, findings)])


def small_model_verdict(
    engine: str, draft: TargetFile, target: TargetFile, findings: Iterable[Finding]
) -> Verdict:
    """What `engine` does with an ordinary model as the draft."""
    reasons = [*model_reasons(engine, draft, "draft"), *model_reasons(engine, target, "target")]
    own, theirs = draft.vocabulary, target.vocabulary
    if engine == LUCEBOX:
        reasons = [("refused", "it takes no ordinary model as the draft")]
    elif engine in (LLAMA_CPP, BUUN) and (own.added_bos, own.added_eos) != (
        theirs.added_bos,
        theirs.added_eos,
    ):
        reasons.append(("refused", _OTHER_ENDS))
    return replace(_conclude(engine, [*reasons, *_finding_reasons(engine, findings)]), note=None)


def head_verdict(
    engine: str, head: HeadFile, target: TargetFile, findings: Iterable[Finding]
) -> Verdict:
    """What one of `HEAD_ENGINES` does with a head."""
    reasons = list(_finding_reasons(engine, findings))
    if engine == LLAMA_CPP and head.kind == "eagle3" and not target.has_layer_taps:
        reasons.append(
            ("refused", f"it cannot capture the layers of a {target.architecture} target")
        )
    return _conclude(engine, reasons)


def with_findings(before: Verdict, findings: Iterable[Finding]) -> Verdict:
    """`before`, once `findings` are known too."""
    reasons = [(before.status, text) for text in before.reasons]
    after = _conclude(before.engine, [*reasons, *_finding_reasons(before.engine, findings)])
    return replace(after, note=after.note and before.note)


def _finding_reasons(engine: str, findings: Iterable[Finding]) -> Iterator[Reason]:
    for finding in findings:
        if engine in finding.stops | finding.harms:
            status: Status = "refused" if engine in finding.stops else "degraded"
            yield status, f"{finding.code} {finding.message}"


def _conclude(engine: str, reasons: Iterable[Reason]) -> Verdict:
    found = dict.fromkeys(reasons)
    known = ENGINES[engine]
    worst_first: tuple[Status, ...] = ("refused", "degraded")
    for status in worst_first:
        if texts := tuple(text for kind, text in found if kind == status):
            return Verdict(engine, known.revision, status, texts)
    return Verdict(engine, known.revision, "ok", (), known.note)


def _spec_reasons(
    engine: str, spec: DraftSpec, dialect: str, target: TargetFile | None
) -> Iterator[Reason]:
    dialects = ENGINES[engine].dialects
    if dialects and dialect not in dialects:
        lifted = ""
        if (engine, dialect) == (IK, "llama.cpp") and spec.variant in _IK_PULL_REQUESTS:
            lifted = f"; revisions since its pull request {_IK_PULL_REQUESTS[spec.variant]} do"
        yield "refused", f"it does not read the {dialect} dialect{lifted}"
    for feature in FEATURES:
        if engine in feature.refused and feature.used_by(spec):
            lifted = f"; {feature.lifted[engine]}" if engine in feature.lifted else ""
            yield "refused", f"it does not implement {feature.name}{lifted}"
        elif engine in feature.degraded and feature.used_by(spec):
            yield "degraded", f"{feature.name}: {feature.degraded[engine]}"
    yield from target_reasons(engine, spec, target)


def _file_reasons(engine: str, draft: DraftFile, target: TargetFile | None) -> Iterator[Reason]:
    """What follows from how another converter put things."""
    stated, spec = draft.stated, draft.spec
    yield from type_reasons(engine, draft.header.tensors.values(), "draft")
    if engine != OURS and stated.unapplied_scale:
        status: Status = "degraded" if engine == LUCEBOX else "refused"
        yield status, "it does not apply the scale that one of the matrices has"
    if engine == LLAMA_CPP and all(x.causal for x in spec.layers) and not stated.causal_flag:
        yield "degraded", "causal layers run as bidirectional, since the causal flag is absent"
    if engine == LLAMA_CPP and spec.variant != "dflash" and not stated.block_size:
        yield "refused", "it wants the block size stated in a draft with a head"
    if engine in (LLAMA_CPP, BUUN) and stated.extra_head:
        yield "refused", "it does not load a second head"
    if engine != OURS and stated.hidden_attention_factor:
        yield "degraded", "YaRN's attention factor stands in a key that it does not read"
    if engine == IK and spec.laguna and not stated.causal_flag:
        yield "refused", "it wants the causal flag set in a Laguna draft"
    if engine == LUCEBOX and draft.dialect != "lucebox" and (spec.laguna or spec.capture_norms):
        yield "degraded", "it knows norms of captured layers only by its own dialect's names"
    if engine == IK and target and (own := draft.vocabulary):
        theirs = target.vocabulary
        if (own.added_bos, own.added_eos) != (theirs.added_bos, theirs.added_eos):
            yield "refused", _OTHER_ENDS
        if theirs.mask_token_id not in (None, spec.mask_token_id):
            yield "refused", f"the target's own mask id is {theirs.mask_token_id}"
