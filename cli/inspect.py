"""`dflash-gguf inspect`."""

from collections.abc import Iterator
from dataclasses import MISSING, fields
from itertools import groupby
from typing import TYPE_CHECKING, Any

import click

from ..formats.draft.spec import DraftSpec
from ..formats.errors import DFlashError, printable
from ..formats.install import has_runtime
from .terminal import console, print_json

if TYPE_CHECKING:
    from ..formats.target.file import TargetFile

_EXACTNESS = {
    True: "yes: on our kernels, a draft changes no token",
    False: "no: where two tokens nearly tie, drafted text may differ from plain",
    None: "not tested for this architecture; `run --draft` warns where it does not hold",
}


@click.command("inspect", short_help="Describe a GGUF, and list a target's known drafts.")
@click.argument("file")
@click.option("--json", "as_json", is_flag=True, help="Print every setting as JSON.")
def command(file: str, as_json: bool) -> None:
    """Show a draft's settings, or a target's types, its MTP head and the drafts known for it.

    FILE is a GGUF. Of owner/repo:Q4_K_M or owner/repo/file.gguf, only the header is fetched.
    A target's checkpoint, as a folder or an id, shows its drafts alone.
    Any other GGUF, such as a LoRA adapter, is named for what it is.
    """
    from rich.table import Column, Table
    from rich.text import Text

    from ..validate.summary import summarise

    summary = summarise(file, _describe_calls)
    if as_json:
        print_json(summary)
        return
    columns = Column(style="bold"), Column(overflow="fold")
    table = Table(*columns, box=None, show_header=False, pad_edge=False)
    rows = {"draft": _draft_rows, "target": _target_rows, "checkpoint": _checkpoint_rows}
    other_rows = _head_rows if "kind" in summary else _other_rows
    for label, value in rows.get(summary["role"], other_rows)(summary):
        table.add_row(label, Text(printable(_text(value)[:400])))
    console().print(table)


def _describe_calls(target: "TargetFile") -> str | None:
    """None without a template, or without the runtime that would run it."""
    if not ((source := target.tool_template or target.chat_template) and has_runtime()):
        return None
    from ..runtime.text.chat_template import ChatTemplate
    from ..runtime.text.traits import QUESTION, traits_of

    template = ChatTemplate(source, target.path)
    try:
        template.render({"messages": [QUESTION]})
        return traits_of(template).describe_calls()
    except DFlashError as error:
        return f"unknown: {error.cause}"


def _text(value: Any) -> str:
    if isinstance(value, dict):
        parts = ((key.replace("_", " "), item) for key, item in value.items() if item is not None)
        return ", ".join(f"{key} {_text(item)}" for key, item in parts)
    if isinstance(value, tuple):
        return ", ".join(map(_text, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.8g}" if isinstance(value, float) else str(value)


def _mask(layer: dict[str, Any]) -> str:
    reach = f"window {layer['window']}" if layer["window"] else "full"
    return f"{reach}, {'causal' if layer['causal'] else 'bidirectional'}"


def _tensor_rows(summary: dict[str, Any], size: int) -> Iterator[tuple[str, str]]:
    from ..validate.memory import format_bytes

    yield "tensors", ", ".join(f"{n} {kind}" for kind, n in summary["tensor_types"].items())
    yield "size", f"{summary['parameters']:,} parameters, {format_bytes(size)}"


def _target_rows(summary: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    yield "target", summary["name"] or "unnamed"
    yield (
        "architecture",
        "{architecture}, {layer_count} layers of {hidden_size}".format_map(summary),
    )
    yield "context", summary["context_length"]
    yield "vocabulary", summary["vocab_size"]
    yield "chat template", summary["has_chat_template"]
    if summary["tool_calls"]:
        yield "tool calls", summary["tool_calls"]
    yield from _tensor_rows(summary, summary["weight_bytes"])
    if foreign := summary["foreign_types"]:
        yield "our kernels", f"no: it does not load, for a fork's tensor type {foreign[0]}"
    else:
        but = f", but not for {' or '.join(parts)}" if (parts := summary["left_to_ggml"]) else ""
        loads = "yes" if summary["exact"] is not None else "if libllama loads it"
        yield "our kernels", f"{loads}, on a CPU with AVX2 or NEON{but}"
        yield "exact text", _EXACTNESS[summary["exact"]]
    if head := summary["mtp_head"]:
        layers = f"{head['layer_count']} layer{'s' * (head['layer_count'] != 1)}"
        use = f"not used: {head['obstacle']}" if head["obstacle"] else "the draft by default"
        yield "MTP head", f"{layers}, {use}"
    yield from _known_rows(summary)


def _checkpoint_rows(summary: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    yield "checkpoint", summary["name"]
    if refusal := summary["refusal"]:
        yield "converts here", f"no: {refusal}"
    yield from _known_rows(summary)


def _head_rows(summary: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    yield summary["role"], summary["description"]
    yield "architecture", summary["architecture"]
    yield "layers", "{layer_count} of width {hidden_size}".format_map(summary)
    yield "target's width", summary["target_hidden_size"]
    if captured := summary["target_layer_ids"]:
        yield "captured layers", f"{_text(captured)} (0-based outputs)"
    scored = f", of which it scores {listed}" if (listed := summary["draft_vocab_size"]) else ""
    yield "vocabulary", f"{summary['vocab_size']}{scored}"
    yield "embedding and head", summary["io_mode"]
    yield from _tensor_rows(summary, summary["weight_bytes"])
    if obstacle := summary["obstacle"]:
        yield "runs here", f"no: {obstacle}"
    else:
        yield "what to do", summary["fix"]


def _other_rows(summary: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    yield summary["role"], summary["description"]
    yield "what to do", summary["fix"]


def _known_rows(summary: dict[str, Any]) -> Iterator[tuple[str, str]]:
    from ..validate.known_drafts import GENERAL, LARGE_BYTES

    for known in summary["known_drafts"]:
        yield "known draft", known["id"]
        yield "", "  {kind} for {made_for}, from {source}".format_map(known)
    if not summary["known_drafts"]:
        yield "known draft", "none; try the smallest model of its family"
    if best := summary["auto_draft"]:
        yield "--draft auto", best["id"]
    elif summary["role"] == "checkpoint":
        yield "--draft auto", f"{GENERAL.id}, if its GGUF has {LARGE_BYTES / 1e9:g} GB or more"
    else:
        yield "--draft auto", "none: it is too small to gain from a model of another family"


def _draft_rows(summary: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    yield "dialect", summary["dialect"]
    yield "variant", summary["variant"]
    yield "block size", summary["block_size"]
    yield "mask token id", summary["mask_token_id"]
    yield "captured layers", f"{_text(summary['target_layer_ids'])} (0-based outputs)"
    runs = groupby(map(_mask, summary["layers"]))
    yield "layers", "; ".join(f"{len(list(run))} x {mask}" for mask, run in runs)
    yield "width", "{hidden_size}, FFN {ffn_size}".format_map(summary)
    yield "heads", "{head_count} of size {head_size}, {kv_head_count} for K/V".format_map(summary)
    yield "RoPE", summary["rope"]
    yield "norm epsilon", summary["rms_eps"]
    yield "context", summary["context_length"]
    yield "vocabulary", summary["vocab_size"] or "not stated"
    yield "embedding and head", summary["io_mode"]
    for field in fields(DraftSpec):
        unusual = field.default is not MISSING and summary[field.name] != field.default
        if unusual and not field.name.startswith("own_"):
            yield field.name.replace("_", " "), summary[field.name]
    yield from _tensor_rows(summary, summary["file_size"])
    for key, value in summary["provenance"].items():
        if value:
            yield key.replace("_", " "), value[:16] if key == "target_fingerprint" else value
    if faults := summary["faults"]:
        yield "faults", f"{len(faults)}, which `dflash-gguf validate` lists; first: {faults[0]}"
