"""GGUFs that hold neither a language model nor a DFlash draft, each known for what it is."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import RoleError, StrPath
from ..gguf.header import Header
from ..gguf.keys import ARCHITECTURE
from ..gguf.tokenizer_keys import TOKENS
from .dialects import detect_dialect


class OtherGguf(RoleError):
    """A sound file where it cannot serve."""

    kind: "OtherKind"


@dataclass(frozen=True)
class OtherKind:
    """`role` is its name in `inspect --json`."""

    role: str
    called: str
    fix: str

    @property
    def description(self) -> str:
        """What it is, and whether it runs."""
        if self in HEADS:
            return f"this is {self.called}, which runs only beside its target"
        return f"this is {self.called}, which dflash-gguf runs neither as a target nor as a draft"

    def refusal(self, path: StrPath) -> OtherGguf:
        """The error for such a file in place of a model or a DFlash draft."""
        error = OtherGguf(path, self.description, self.fix)
        error.kind = self
        return error


_AS_DRAFT = "Give it as --draft, as it is, and the model that it belongs to as --target."
MTP_HEAD = OtherKind("mtp-head", "an MTP (multi-token prediction) head", _AS_DRAFT)
ASSISTANT = OtherKind(MTP_HEAD.role, "a Gemma 4 assistant, a kind of MTP head", _AS_DRAFT)
EAGLE = OtherKind("eagle-head", "an EAGLE-3 head", _AS_DRAFT)
HEADS = (MTP_HEAD, ASSISTANT, EAGLE)
_RECONVERT = "Use a GGUF of it that llama.cpp's convert_hf_to_gguf.py made."
FORKS_MTP_HEAD = OtherKind(MTP_HEAD.role, "an MTP head in a fork's layout", _RECONVERT)
FORKS_EAGLE = OtherKind(EAGLE.role, "an EAGLE head in a fork's layout", _RECONVERT)
PROJECTOR = OtherKind(
    "mmproj",
    "a multimodal projector (mmproj)",
    "Use the language model's GGUF that is published with it. Text needs no projector.",
)
LORA = OtherKind(
    "lora",
    "a LoRA adapter",
    "Give it as --lora, and its base model as --target.",
)
CONTROL_VECTOR = OtherKind(
    "control-vector", "a control vector", "Use the GGUF of the model that it was made for."
)
IMATRIX = OtherKind(
    "imatrix",
    "an importance matrix (imatrix)",
    "It only guides quantisation. Use one of the model's GGUFs that are published with it.",
)
VOCABULARY = OtherKind(
    "vocabulary",
    "a vocabulary with no weights (vocab-only)",
    "Use a GGUF of the whole model, converted without --vocab-only.",
)
PER_LAYER_TABLE = OtherKind(
    "per-layer-embedding",
    "a model's per-layer embedding table",
    "Use a GGUF of the whole model, converted with neither --ple-only nor --no-ple.",
)

_BY_TYPE = {"adapter": LORA, "imatrix": IMATRIX, "mmproj": PROJECTOR, "projector": PROJECTOR}
# The first pattern that matches counts.
_BY_ARCHITECTURE = {
    r"gemma4-assistant": ASSISTANT,
    r"gemma4_assistant|.*[-_]mtp": FORKS_MTP_HEAD,
    r"eagle3": EAGLE,
    r"eagle.*": FORKS_EAGLE,
    r"clip": PROJECTOR,
    r"controlvector": CONTROL_VECTOR,
}
_BLOCK = re.compile(r"blk\.([0-9]+)\.(nextn\.)?")


def other_kind(headers: Sequence[Header]) -> OtherKind | None:
    """What the splits of one file hold, unless that is a model or a draft, sound or damaged."""
    keys = headers[0].metadata
    if detect_dialect(headers[0]):
        return None
    if kind := _BY_TYPE.get(str(keys.get("general.type"))):
        return kind
    for pattern, kind in _BY_ARCHITECTURE.items():
        if re.fullmatch(pattern, str(keys.get(ARCHITECTURE))):
            return kind
    # One split of a whole model may hold any few of its tensors.
    if keys.get("split.count", 1) not in (0, len(headers)):
        return None
    names = [name for header in headers for name in (*header.tensors, *header.foreign_tensors)]
    if not names and TOKENS in keys:
        return VOCABULARY
    if names == ["per_layer_token_embd.weight"]:
        return PER_LAYER_TABLE
    return MTP_HEAD if _starts_at_prediction_layer(names) else None


def refuse_other_kind(headers: Sequence[Header]) -> None:
    """Raise if `other_kind` knows the file."""
    if kind := other_kind(headers):
        raise kind.refusal(headers[0].path)


def _starts_at_prediction_layer(names: list[str]) -> bool:
    """A model that embeds its head has ordinary layers before it."""
    blocks = [(int(found[1]), bool(found[2])) for found in map(_BLOCK.match, names) if found]
    return bool(blocks) and (min(blocks)[0], True) in blocks
