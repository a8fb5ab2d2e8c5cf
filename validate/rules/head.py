"""P, continued: whether an MTP or EAGLE-3 head fits the target."""

from collections.abc import Iterator
from dataclasses import replace

from ...formats.target.file import TargetFile
from ...formats.target.fingerprint import embedding_signs, signs_differ
from ...formats.target.head import ASSISTED, HeadFile
from ...formats.target.memory import cell_size
from ..findings import ALL, Finding, Rule
from . import pair
from .pair import IoMode

OWN_HEAD = "Use the head that was published for this very model"

OTHER_MODEL = Rule(
    "P026",
    "head-of-another-model",
    "error",
    "An MTP head is a further layer of one model, and Gemma 4's assistant reads that model's "
    "cache. The target has another architecture, or layers of another number or size.",
    OWN_HEAD,
    ALL,
)
NOT_RUN = Rule(
    "P027",
    "head-does-not-run",
    "error",
    "libllama refuses the head or aborts on it. It lacks a tensor, has a fork's layout, or is of "
    "an architecture whose head libllama does not implement.",
    "Use a GGUF of the head that llama.cpp's converter made, or run with `--draft none`",
    ALL,
)


def io_mode(head: HeadFile, target: TargetFile | None) -> IoMode:
    """Whose embedding and output matrix the head uses."""
    if target and any(_check_tables(head, target)):
        return "invalid"
    if head.embedding and head.head:
        return "self-contained"
    return "mixed" if head.embedding or head.head else "shared"


def check(head: HeadFile, target: TargetFile) -> Iterator[Finding]:
    """Everything that the two headers show."""
    if head.obstacle:
        yield NOT_RUN.finding(head.obstacle)
    if not head.inside:
        for finding in _check_fit(head, target):
            yield replace(finding, fix=OWN_HEAD)
        if not head.embedding and head.kind == "mtp":
            yield NOT_RUN.finding("it has no embedding of its own, which libllama requires")


def check_weights(head: HeadFile, target: TargetFile) -> Iterator[Finding]:
    """An MTP head's file has a copy of its model's embedding. This reads 16 rows of each."""
    own, theirs = head.embedding, target.embedding
    if head.kind != "mtp" or head.inside or not own or own.shape != theirs.shape:
        return
    if not target.rotations and signs_differ(embedding_signs(own), embedding_signs(theirs)):
        finding = pair.OTHER_TARGET.finding("its copy of the embedding is not this target's")
        yield replace(finding, fix=OWN_HEAD)


def _check_fit(head: HeadFile, target: TargetFile) -> Iterator[Finding]:
    if head.target_hidden_size != target.hidden_size:
        yield pair.WIDTH.finding(
            f"the head reads states of {head.target_hidden_size} values, "
            f"and the target is {target.hidden_size} wide"
        )
    made_for = {"mtp": head.architecture, "assistant": ASSISTED}.get(head.kind)
    if made_for not in (None, target.architecture):
        yield OTHER_MODEL.finding(
            f"the head is for a {made_for:.40} model, not for {target.architecture:.40}"
        )
    elif head.kind == "mtp" and head.layers.start != target.layer_count:
        yield OTHER_MODEL.finding(
            f"the head follows {head.layers.start} layers, and the target has {target.layer_count}"
        )
    elif head.kind == "assistant":
        # It attends to the caches of the target's last two layers.
        last = {cell_size(target, layer) for layer in range(target.layer_count)[-2:]}
        if not last.issuperset(cell_size(head, layer) for layer in head.layers):
            yield OTHER_MODEL.finding("its attention heads are not those of the target's cache")
    if head.vocab_size != target.vocab_size:
        message = f"the head has {head.vocab_size} tokens and the target {target.vocab_size}"
        yield pair.VOCAB_SIZE.finding(message)
    # A head gets the target's ids and never a text, so other spellings do not keep it from running.
    for finding in pair.check_tokens(head.vocabulary, target.vocabulary):
        yield replace(finding, stops=frozenset(), harms=ALL)
    for layer in head.target_layer_ids:
        if not -1 <= layer < target.layer_count:
            message = f"it reads layer {layer}, and the target has {target.layer_count} layers"
            yield pair.LAYER_RANGE.finding(message)
    yield from _check_tables(head, target)


def _check_tables(head: HeadFile, target: TargetFile) -> Iterator[Finding]:
    scored = head.draft_vocab_size or target.vocab_size
    for role, table, rows in (
        ("embedding", head.embedding, target.vocab_size),
        ("head", head.head, scored),
    ):
        wanted = (rows, head.hidden_size)
        if table and (table.shape[1:] != wanted[1:] or table.shape[0] < rows):
            yield pair.IO_SHAPE.finding(
                f"{table.name} has shape {list(table.shape)}, and the pair needs {list(wanted)}"
            )
        elif table or head.kind != "eagle3":
            continue
        elif wanted != (target.vocab_size, target.hidden_size):
            yield pair.IO_SHAPE.finding(
                f"it borrows the target's {role}, which does not have the shape {list(wanted)}"
            )
        elif role in target.rotations:
            yield pair.IO_SHAPE.finding(f"it borrows a {role} that is stored Hadamard-rotated")
