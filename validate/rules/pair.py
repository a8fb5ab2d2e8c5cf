"""P: whether the draft fits its target."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from ...formats.draft.file import DraftFile
from ...formats.gguf.entries import decode_text
from ...formats.gguf.tokenizer_keys import Vocabulary
from ...formats.target.file import TargetFile
from ..findings import ALL, BUUN, IK, LLAMA_CPP, OURS, RECONVERT, Finding, Rule
from ..memory import format_bytes

IoMode = Literal["shared", "self-contained", "mixed", "invalid"]

_RIGHT_TARGET = "Use the target that the draft was trained for; its model card names it"
_REWRITE = "`dflash-gguf convert {draft} --target {target} -o NEW.gguf`"

WIDTH = Rule(
    "P001",
    "width-mismatch",
    "error",
    "The draft reads the target's hidden states and usually its embedding and head, "
    "so the two must have the same hidden size.",
    _RIGHT_TARGET,
    ALL,
)
VOCAB_SIZE = Rule(
    "P002",
    "vocabulary-size-mismatch",
    "error",
    "The two have different numbers of tokens. llama.cpp does not check this for a DFlash draft.",
    _RIGHT_TARGET,
    frozenset({OURS}),
)
VOCAB_TYPE = Rule(
    "P003",
    "vocabulary-type-mismatch",
    "error",
    "The two tokenizers are of different kinds.",
    _RIGHT_TARGET,
    frozenset({IK, OURS}),
)
TOKEN_TEXT = Rule(
    "P004",
    "token-mismatch",
    "error",
    "An id stands for different text in the two files. Padding tokens are not compared.",
    _RIGHT_TARGET + ". If this is that target, copy its tokenizer: " + _REWRITE,
    frozenset({IK, OURS}),
)
LAYER_RANGE = Rule(
    "P005",
    "captured-layer-out-of-range",
    "error",
    "A captured layer does not exist in the target; llama.cpp aborts on that. "
    "Ids here are always 0-based layer outputs, one less than llama.cpp's files store.",
    _RIGHT_TARGET,
    ALL,
)
LAYER_TWICE = Rule(
    "P006",
    "captured-layer-twice",
    "error",
    "The list of captured layers names one twice, so another is probably missing.",
    RECONVERT,
)
LAST_LAYER = Rule(
    "P007",
    "last-layer-captured",
    "warning",
    "The draft reads the target's last layer. Engines capture that before the final norm, while "
    "transformers returns it after, and llama.cpp exposes it for few architectures. "
    "It is also what ids that are one too high look like.",
    "Measure it: `dflash-gguf validate {draft} --target {target} --probe`",
)
NO_TAPS = Rule(
    "P008",
    "target-without-taps",
    "warning",
    "llama.cpp exposes hidden states for only some architectures, and aborts on the others.",
    "Use our runtime: `dflash-gguf run --target {target} --draft {draft}`",
)
IO_SHAPE = Rule(
    "P009",
    "invalid-io",
    "error",
    "The draft's own embedding or head does not fit the target's hidden size and vocabulary.",
    _RIGHT_TARGET,
    frozenset({LLAMA_CPP, IK, OURS}),
)
IO_MODE = Rule(
    "P010",
    "io-mode",
    "info",
    "Says whether the embedding and the head are the target's (shared), the draft's own "
    "(self-contained) or one of each (mixed), and what sharing saves. llama.cpp cannot "
    "borrow a head under `--split-mode tensor`.",
    "Nothing, unless the target is split by tensor; then convert with `--io self-contained`",
)
MASK_RANGE = Rule(
    "P011",
    "mask-outside-target",
    "error",
    "The mask id has no row in the target's embedding.",
    _RIGHT_TARGET,
    ALL,
)
MASK_DIFFERS = Rule(
    "P012",
    "mask-differs-from-target",
    "warning",
    "The target's tokenizer names another mask token than the draft uses. ik refuses that.",
    "Compare it with its checkpoint: `dflash-gguf validate {draft} --source {source}`",
)
SECTIONS = Rule(
    "P013",
    "missing-rope-sections",
    "warning",
    "The target uses M-RoPE and the draft has no sections. In llama.cpp, an image in the prompt "
    "then causes an error, or almost nothing is accepted after it.",
    "Rewrite it: " + _REWRITE,
    harms=frozenset({LLAMA_CPP}),
)
EMBEDDING_SCALE = Rule(
    "P014",
    "missing-embedding-scale",
    "warning",
    "Gemma multiplies its embedding by the root of its hidden size. A draft that borrows that "
    "embedding usually does the same, and most checkpoints do not say so.",
    RECONVERT,
    harms=frozenset({LLAMA_CPP, IK, BUUN, OURS}),
)
OTHER_TARGET = Rule(
    "P015",
    "other-target",
    "warning",
    "The target is not the one that the draft was converted for. The recorded fingerprint covers "
    "its sizes, its tokens and a sample of its embedding, and survives quantisation.",
    _RIGHT_TARGET,
)
ROTATED = Rule(
    "P016",
    "rotated-target",
    "warning",
    "The draft borrows an embedding or a head that the target stores in a rotated basis. "
    "Our runtime undoes the rotation. Other engines do not, and accept next to nothing.",
    "Convert the draft with `--io self-contained` against a GGUF of the target that is not rotated",
    harms=ALL - {OURS},
)
PRE_TOKENIZER = Rule(
    "P018",
    "pre-tokenizer-mismatch",
    "warning",
    "The draft names another pre-tokenizer than the target. A draft never tokenises text, "
    "but an engine refuses a name that it does not know.",
    "Copy the target's tokenizer: " + _REWRITE,
)
EMBEDDING_CAPTURED = Rule(
    "P023",
    "embedding-captured",
    "warning",
    "Another converter's file reads the target's embedding as a layer. DeepSpec and NeMo can train "
    "that, but it is also what ids that are one too low look like.",
    "Measure it: `dflash-gguf validate {draft} --target {target} --probe`",
)

# By how many tokens llama.cpp and its forks let two vocabularies differ in size.
MOST_PADDING = 128
_PADDING = re.compile(rb"\[PAD\d+\]")


def io_mode(draft: DraftFile, target: TargetFile | None) -> IoMode:
    """Whose embedding and head the draft uses."""
    spec = draft.spec
    broken = any(fault.role in ("embedding", "head") for fault in draft.faults)
    if broken or (spec.draft_vocab_size and not spec.own_head):
        return "invalid"
    if target and (spec.hidden_size != target.hidden_size or any(_check_own_io(draft, target))):
        return "invalid"
    if spec.own_embedding != spec.own_head:
        return "mixed"
    return "self-contained" if spec.own_head else "shared"


def check_layer_list(draft: DraftFile, target: TargetFile | None) -> Iterator[Finding]:
    """The captured layers, as far as they can be judged with or without a target."""
    layers = draft.spec.target_layer_ids
    for layer in dict.fromkeys(layers):
        if layer < -1:
            yield LAYER_RANGE.finding(f"captured layer {layer} is below -1, the embedding")
        elif layer == -1 and not draft.provenance.source:
            yield EMBEDDING_CAPTURED.finding("captured layer -1 is the target's embedding")
        elif target and layer >= target.layer_count:
            message = f"layer {layer} is captured, and the target has {target.layer_count} layers"
            yield LAYER_RANGE.finding(f"{message} (0 to {target.layer_count - 1})")
        elif target and layer == target.layer_count - 1 and not draft.spec.after_final_norm:
            yield LAST_LAYER.finding(f"captured layer {layer} is the target's last")
        if layers.count(layer) > 1:
            yield LAYER_TWICE.finding(f"layer {layer} is captured twice in {list(layers)}")


def check(draft: DraftFile, target: TargetFile) -> Iterator[Finding]:
    """Everything that the two headers show."""
    spec = draft.spec
    if spec.hidden_size != target.hidden_size:
        features = len(spec.target_layer_ids) * target.hidden_size
        yield WIDTH.finding(
            f"the draft is {spec.hidden_size} wide and the target {target.hidden_size}, "
            f"so it reads {spec.feature_size} features where the target gives {features}"
        )
    yield from _check_vocabulary(draft, target)
    yield from _check_own_io(draft, target)
    if spec.mask_token_id >= target.vocab_size:
        tokens = f"the target has {target.vocab_size} tokens"
        yield MASK_RANGE.finding(f"the mask id is {spec.mask_token_id}, and {tokens}")
    elif (theirs := target.vocabulary.mask_token_id) not in (None, spec.mask_token_id):
        yield MASK_DIFFERS.finding(f"the mask id is {spec.mask_token_id}, the target's {theirs}")
    if draft.dialect == "llama.cpp":
        if not target.has_layer_taps:
            yield NO_TAPS.finding(f"llama.cpp exposes no layers of a {target.architecture} target")
        if target.rope_sections and not spec.rope_sections:
            sections = list(target.rope_sections)
            yield SECTIONS.finding(f"the target has M-RoPE sections {sections}, the draft none")
    unscaled = math.isclose(spec.embedding_scale, 1) and not draft.provenance.saw_target
    if target.embedding_scale != 1 and unscaled:
        scale = f"{target.embedding_scale:.4g}"
        yield EMBEDDING_SCALE.finding(f"the target scales its embedding by {scale}, the draft by 1")
    if rotated := [role for role in target.rotations if role not in draft.tensors]:
        yield ROTATED.finding(f"the target stores its {' and '.join(rotated)} Hadamard-rotated")
    if (mode := io_mode(draft, target)) != "invalid":
        yield IO_MODE.finding(f"IO is {mode}: {_describe_sharing(draft, target)}")


def naming_the_target(finding: Finding, draft: DraftFile) -> Finding:
    """`finding`, with the right target's name in its fix if the draft records that."""
    if name := draft.provenance.target_name:
        named = f"Use {name[:80]}, the target that the draft was made for"
        return replace(finding, fix=finding.fix.replace(_RIGHT_TARGET, named))
    return finding


def check_fingerprint(draft: DraftFile, target: TargetFile, weights: bool) -> Iterator[Finding]:
    """Whether the target is the one recorded; `weights` reads 16 of its rows."""
    recorded = draft.provenance.target_fingerprint
    if recorded and (difference := target.differs_from(recorded, weights=weights)):
        name = (draft.provenance.target_name or "another target")[:80]
        yield OTHER_TARGET.finding(f"it was converted for {name}, with other {difference}")


def _describe_sharing(draft: DraftFile, target: TargetFile) -> str:
    tables = {"embedding": target.embedding, "head": target.head}
    borrowed = {role: table for role, table in tables.items() if role not in draft.tensors}
    if borrowed:
        saved = format_bytes(sum(table.nbytes for table in set(borrowed.values())))
        return f"borrowing the target's {' and '.join(borrowed)} saves {saved}"
    own = format_bytes(sum(table.nbytes for table in {draft.tensors[role] for role in tables}))
    return f"its own embedding and head take {own}"


def _check_own_io(draft: DraftFile, target: TargetFile) -> Iterator[Finding]:
    rows = {
        "embedding": target.vocab_size,
        "head": min(draft.spec.draft_vocab_size or target.vocab_size, target.vocab_size),
    }
    for role, count in rows.items():
        wanted = (count, target.hidden_size)
        if (tensor := draft.tensors.get(role)) and tensor.shape != wanted:
            yield IO_SHAPE.finding(
                f"the draft's {role} {tensor.name} has shape {list(tensor.shape)}, "
                f"and the target needs {list(wanted)}"
            )


def _check_vocabulary(draft: DraftFile, target: TargetFile) -> Iterator[Finding]:
    size = draft.spec.vocab_size
    if size and size != target.vocab_size:
        message = f"the draft has {size} tokens and the target {target.vocab_size}"
        stops = {IK, OURS} if abs(size - target.vocab_size) > MOST_PADDING else None
        yield VOCAB_SIZE.finding(message, stops=stops)
    if (own := draft.vocabulary) is None:
        return
    yield from check_tokens(own, target.vocabulary)
    ours, theirs = own.pre_tokenizer, target.vocabulary.pre_tokenizer
    if ours and ours != theirs:
        yield PRE_TOKENIZER.finding(
            f"the pre-tokenizer is {ours!r:.40}, the target's {theirs!r:.40}"
        )


def check_tokens(own: Vocabulary, theirs: Vocabulary) -> Iterator[Finding]:
    """Whether each id that both have means the same to the draft and to the target."""
    if own.kind != theirs.kind:
        kinds = f"{own.kind[:40]!r} and the target's {theirs.kind[:40]!r}"
        yield VOCAB_TYPE.finding(f"the draft's tokenizer is {kinds}")
    if own.tokens == theirs.tokens:
        return
    pairs = zip(own.tokens.byte_strings(), theirs.tokens.byte_strings(), strict=False)
    differing = [
        (token, ours, other)
        for token, (ours, other) in enumerate(pairs)
        if ours != other and not (_PADDING.fullmatch(ours) or _PADDING.fullmatch(other))
    ]
    if differing:
        token, ours, other = differing[0]
        yield TOKEN_TEXT.finding(
            f"token {token} is {decode_text(ours[:40])!r} in the draft and "
            f"{decode_text(other[:40])!r} in the target ({len(differing):,} differ in all)"
        )
