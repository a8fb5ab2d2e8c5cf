"""F: faults of the draft file by itself."""

from collections.abc import Iterator

import numpy as np

from ...formats.draft.file import DraftFile
from ...formats.gguf.faults import Defect, Fault
from ...formats.gguf.weights import Weight, can_decode
from ..findings import ALL, IK, LLAMA_CPP, LUCEBOX, OURS, RECONVERT, Finding, Rule

TRUNCATED = Rule(
    "F001",
    "truncated-file",
    "error",
    "The file ends before its last tensor does, as a broken download or a full disk leaves it.",
    "Download or convert the file again",
    ALL,
)
OVERLAP = Rule(
    "F002",
    "overlapping-tensors",
    "error",
    "Two tensors claim the same bytes, so at least one holds the wrong weights.",
    RECONVERT,
    ALL,
)
MISALIGNED = Rule(
    "F003",
    "misaligned-tensor",
    "error",
    "A tensor does not start at the first aligned byte after the one before it. "
    "ggml loads no such file.",
    RECONVERT,
    ALL,
)
MISSING_KEY = Rule(
    "F004",
    "missing-key",
    "error",
    "A key that the dialect's loader requires is absent.",
    RECONVERT,
    ALL,
)
KEY_TYPE = Rule(
    "F005",
    "wrong-key-type",
    "error",
    "A key has another type than loaders ask for. They convert nothing, not even INT32 to UINT32.",
    RECONVERT,
    ALL,
)
KEY_VALUE = Rule(
    "F006",
    "impossible-key-value",
    "error",
    "A size is zero or past our limits, a factor is not a positive number, "
    "or an array has the wrong length.",
    RECONVERT,
    ALL,
)
ASSUMED_KEY = Rule(
    "F007",
    "assumed-key",
    "warning",
    "The RoPE base or the block size is absent, so engines fall back on a default. "
    "Converters that miss a nested config field leave such files. They load, but few of "
    "their guesses are accepted.",
    "Measure it: `dflash-gguf validate {draft} --target {target} --probe`, or give `convert` the "
    "value with `--rope-theta` or `--block-size`",
)
MISSING_TENSOR = Rule(
    "F008",
    "missing-tensor",
    "error",
    "A tensor that the keys call for is absent. A converter that finds no weights can "
    "write a file with none at all.",
    RECONVERT,
    ALL,
)
UNKNOWN_TENSOR = Rule(
    "F009",
    "unknown-tensor",
    "error",
    "The file has a tensor that its keys do not call for. "
    "Loaders stop with a wrong tensor count; lucebox skips the tensor.",
    RECONVERT,
    ALL - {LUCEBOX},
)
SHAPE = Rule(
    "F010",
    "wrong-shape",
    "error",
    "A tensor's shape is not the one that the keys give.",
    RECONVERT,
    ALL,
)
TENSOR_TYPE = Rule(
    "F011",
    "wrong-tensor-type",
    "error",
    "Norms, biases, sinks and convolution bases must be F32, `d2t` must be I64, and a matrix "
    "must have a type that ggml can multiply by. Otherwise ggml aborts at the first block.",
    RECONVERT,
    ALL,
)
NOT_FINITE = Rule(
    "F012",
    "non-finite-weights",
    "error",
    "A tensor holds NaN or Inf, in its values or in a quantised block's scale. "
    "It spreads to every logit, and nothing is accepted.",
    RECONVERT + ", with `--type bf16` if f16 overflowed",
)
ALL_ZERO = Rule(
    "F013",
    "all-zero-weights",
    "error",
    "A matrix or a norm is zero throughout, as after a download that only reserved the space.",
    "Download or convert the file again",
)
BAD_D2T = Rule(
    "F014",
    "bad-d2t",
    "error",
    "A reduced vocabulary needs its own head, and a `d2t` of distinct target ids. "
    "Checkpoints store offsets there; a GGUF must hold the ids themselves.",
    RECONVERT,
    ALL - {LUCEBOX},
)
NO_PATTERN = Rule(
    "F015",
    "window-without-pattern",
    "error",
    "A sliding window is set, but not which layers slide. "
    "llama.cpp refuses the file, and other engines run without the window.",
    RECONVERT,
    frozenset({LLAMA_CPP, OURS}),
)
NO_WINDOW = Rule(
    "F016",
    "pattern-without-window",
    "error",
    "Layers are marked as sliding, but the window's size is absent. "
    "Acceptance falls once the text outgrows the window that the draft was trained with.",
    RECONVERT,
    frozenset({OURS}),
)
MASK = Rule(
    "F017",
    "bad-mask-id",
    "error",
    "The mask token's id is absent or outside the vocabulary. "
    "Engines load such a file, and then fail at each draft step or fill the block with token 0.",
    RECONVERT + ", with `--mask-token-id` if the config has none",
    frozenset({OURS}),
)
FEATURE_WIDTH = Rule(
    "F018",
    "inconsistent-captures",
    "error",
    "The count or the total size of the captured layers disagrees with their list.",
    RECONVERT,
    ALL - {LUCEBOX},
)
UNSUPPORTED = Rule(
    "F019",
    "unimplemented-feature",
    "warning",
    "The draft uses something that its own engine implements and dflash-gguf does not, "
    "such as a Domino head or a fork's quantisation type. That part goes unchecked.",
    "Run it in the engine that it was made for",
    frozenset({OURS}),
)
NO_CAPTURE_COUNT = Rule(
    "F020",
    "missing-capture-count",
    "info",
    "The file lists its captured layers without their count, which older lucebox builds require.",
    "Rewrite it: `dflash-gguf convert {draft} --target {target} --dialect lucebox`",
)

_MAY_BE_ZERO = ("_bias", "sinks", "_conv_proj", "d2t", ".slots", ".ranks", ".attention")
_RULE_OF = {
    Defect.TRUNCATED: TRUNCATED,
    Defect.OVERLAP: OVERLAP,
    Defect.MISALIGNED: MISALIGNED,
    Defect.MISSING_KEY: MISSING_KEY,
    Defect.KEY_TYPE: KEY_TYPE,
    Defect.KEY_VALUE: KEY_VALUE,
    Defect.ASSUMED_KEY: ASSUMED_KEY,
    Defect.MISSING_TENSOR: MISSING_TENSOR,
    Defect.UNKNOWN_TENSOR: UNKNOWN_TENSOR,
    Defect.SHAPE: SHAPE,
    Defect.TENSOR_TYPE: TENSOR_TYPE,
    Defect.NO_PATTERN: NO_PATTERN,
    Defect.NO_WINDOW: NO_WINDOW,
    Defect.MASK: MASK,
    Defect.FEATURE_WIDTH: FEATURE_WIDTH,
}


def describe(fault: Fault) -> Finding:
    """The finding for a fault that the contract does not claim."""
    if fault.defect == Defect.UNSUPPORTED:
        return UNSUPPORTED.finding(f"the draft uses {fault.message}, which dflash-gguf lacks")
    stops = None
    if fault.defect == Defect.MISSING_TENSOR:
        part = (fault.role or "").rpartition(".")[2]
        if part in ("v", "confidence_bias"):  # llama.cpp derives V from K, and needs no bias.
            stops = ALL - {LLAMA_CPP}
        elif part == "sinks":
            stops = ALL - {LLAMA_CPP, IK, LUCEBOX}
    return _RULE_OF[fault.defect].finding(fault.message, stops=stops)


def check_header(draft: DraftFile) -> Iterator[Finding]:
    """What the reader's faults do not cover."""
    if draft.spec.draft_vocab_size and not draft.spec.own_head:
        yield BAD_D2T.finding("there is a d2t, but no head for it to map")
    if draft.stated.lacks_capture_count:
        yield NO_CAPTURE_COUNT.finding("the number of captured layers is not stated")


def readable_weights(draft: DraftFile) -> dict[str, Weight]:
    """By role, the tensors that are whole, well formed and of a type that we can decode."""
    faulty = {fault.role for fault in draft.faults}
    return {
        role: Weight.stored(tensor)
        for role, tensor in draft.tensors.items()
        if draft.sized
        and role not in faulty
        and all(t.offset + t.nbytes <= draft.header.file_size for t in (tensor, tensor.scale) if t)
        and can_decode(tensor.type)
    }


def check_d2t(draft: DraftFile, vocab_size: int) -> Iterator[Finding]:
    """The one table whose values serve as indices. `vocab_size` is 0 where it is unknown."""
    if table := readable_weights(draft).get("d2t"):
        ids = table.array()
        if ids.min() < 0 or 0 < vocab_size <= ids.max():
            span = f"from {ids.min()} to {ids.max()}"
            yield BAD_D2T.finding(f"d2t holds ids {span}, and there are {vocab_size} tokens")
        elif repeats := ids.size - np.unique(ids).size:
            message = f"{repeats} of the {ids.size} ids in d2t repeat others; are they offsets?"
            yield BAD_D2T.finding(message, stops=[OURS])


def check_weights(draft: DraftFile) -> Iterator[Finding]:
    """Scan every tensor, a piece at a time."""
    distinct = {draft.tensors[role]: (role, w) for role, w in readable_weights(draft).items()}
    for role, weight in distinct.values():
        name, bad, nonzero = weight.name, 0, False
        for piece in weight.pieces():
            with np.errstate(all="ignore"):
                values = weight.array(*piece)
                bad += values.size - int(np.count_nonzero(np.isfinite(values)))
                nonzero = nonzero or bool(values.any())
        if bad:
            yield NOT_FINITE.finding(f"{name} ({weight.type.name}) holds {bad:,} NaN or Inf values")
        elif not nonzero and not role.endswith(_MAY_BE_ZERO):
            yield ALL_ZERO.finding(f"{name} ({weight.type.name}) is zero throughout")
