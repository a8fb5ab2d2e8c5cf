"""What a training starts from, checked before any of the long work."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..convert.named import as_gguf
from ..convert.pairing import fit, shared, with_mask_embedding
from ..convert.source import SourceDraft, from_checkpoint, from_gguf
from ..convert.target import PairedTarget, load_target
from ..formats.checkpoint.config import Config
from ..formats.checkpoint.overrides import Overrides
from ..formats.checkpoint.zlab_config import spec_of, zlab_config
from ..formats.draft.spec import DraftSpec
from ..formats.errors import DFlashError, StrPath
from ..formats.gguf.header import TensorInfo
from ..formats.gguf.weights import Weight
from ..formats.hub.model_ref import NO_DRAFT
from ..formats.hub.resolve import names_gguf, prefer_checkpoint, resolve_checkpoint
from ..formats.prompts import TaskPrompt, require_text
from ..formats.target.adapter import with_adapter
from ..formats.target.file import TargetFile
from ..runtime.loading.load import open_pair
from ..runtime.options import THINKING, EngineConfig
from ..runtime.text.job import require_thinking_switch
from ..validate.features import FEATURES
from ..validate.swap import noticing_a_swap
from .design import design_draft
from .options import TrainingArgs
from .prompts import GivenPrompts, Source, WrittenPrompts, digest_of, load_prompts

_DIGESTED_BYTES = 4096


@dataclass(frozen=True)
class Inputs:
    """The arguments, with the files that they name opened."""

    target: TargetFile
    engine: EngineConfig
    prompts: list[TaskPrompt] | None
    # Those of every request.
    options: dict[str, Any]
    start: SourceDraft | None

    @property
    def source(self) -> Source:
        """The given prompts, or else the target's own."""
        if self.prompts is None:
            return WrittenPrompts(self.options)
        return GivenPrompts(self.prompts, self.options)

    def draft_config(self) -> dict[str, Any]:
        """That of the draft to train."""
        spec = self.start.spec if self.start else design_draft(self.target)
        return zlab_config(spec, self.target.layer_count)

    def identity(self) -> dict[str, str]:
        """By flag, what a later run in the same folder must have too."""
        adapter = self.target.adapter
        return {
            "--target": _digest(map(_first_bytes, self.target.tensors.values())),
            "--lora": _file_digest(adapter) if adapter else "",
            "--prompts": digest_of(self.prompts) if self.prompts else "",
            "--from": _weights_digest(self.start.weights) if self.start else "",
            "--raw": json.dumps(self.options["raw"]),
            "--thinking": json.dumps((self.options["template_options"] or {}).get(THINKING)),
        }


def open_inputs(args: TrainingArgs) -> Inputs:
    """Nothing is loaded yet."""
    engine = EngineConfig(
        context=args.context, lora=args.lora, threads=args.threads, gpu_layers=args.gpu_layers
    )
    prompts = None if args.prompts is None else load_prompts(args.prompts)
    with noticing_a_swap(args.start, args.target):
        target, _ = open_pair(as_gguf(args.target), NO_DRAFT)
        start = None if args.start is None else _open_start(args.start, load_target(target.path))
    if args.lora is not None:
        target = with_adapter(target, args.lora)
    if target.rotations:
        cause = "its embedding or head is stored in a Hadamard-rotated basis"
        raise DFlashError(target.path, cause, "Train against an ordinary GGUF of this model.")
    for table in (target.embedding, target.head):
        Weight.stored(table).array(0, 1)  # Raises for a type that cannot be unpacked.
    raw = args.raw or not target.chat_template
    if args.thinking is not None:
        require_thinking_switch(target, raw)
    for prompt in prompts if raw and prompts else ():
        require_text(prompt)
    options = {
        "max_tokens": args.max_tokens,
        "raw": raw,
        "template_options": None if args.thinking is None else {THINKING: args.thinking},
    }
    return Inputs(target, engine, prompts, options, start)


def _open_start(name: StrPath, target: PairedTarget) -> SourceDraft:
    """A plain DFlash draft that borrows the target's embedding and head."""
    source = prefer_checkpoint(name, draft=True)
    if names_gguf(source):
        draft = from_gguf(source, None, target, Overrides())
    else:
        draft = from_checkpoint(resolve_checkpoint(source), target, Overrides(), False)
    fix = "Leave out --from to train a new draft."
    draft = with_mask_embedding(fit(draft, target), target)
    try:
        draft = shared(draft, target)
    except DFlashError as error:
        raise DFlashError(draft.path, error.cause, fix) from None
    # Converting adds the sections again.
    spec = replace(draft.spec, rope_sections=())
    kept = spec_of(Config(draft.path, zlab_config(spec, target.layer_count)))
    if lost := _lost(spec, kept):
        raise DFlashError(draft.path, f"training does not implement {lost}", fix)
    for weight in draft.weights.values():
        if not np.isfinite(weight.array()).all():
            raise DFlashError(weight.path, f"tensor {weight.name} is not finite", fix)
    return replace(draft, spec=spec)


def _lost(spec: DraftSpec, kept: DraftSpec) -> str:
    """What `spec` has beyond `kept`, by the feature matrix's name if there is one."""
    if spec == kept:
        return ""
    named = (one.name for one in FEATURES if one.used_by(spec) and not one.used_by(kept))
    changed = (f.name for f in fields(spec) if getattr(spec, f.name) != getattr(kept, f.name))
    return next(named, None) or f"its {next(changed)}"


def _first_bytes(tensor: TensorInfo) -> bytes:
    """A fine-tune has its base model's header, so only weights tell them apart."""
    with tensor.path.open("rb") as file:
        file.seek(tensor.offset)
        return file.read(min(tensor.nbytes, _DIGESTED_BYTES))


def _weights_digest(weights: Mapping[str, Weight]) -> str:
    return _digest(weights[role].array(0, 1).tobytes() for role in sorted(weights))


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()
