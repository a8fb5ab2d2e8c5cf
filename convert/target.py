"""What a draft takes from its target, be that a GGUF or a Hugging Face checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ..formats.checkpoint.causal_lm import open_causal_lm
from ..formats.checkpoint.draft import read_config
from ..formats.checkpoint.weight_files import read_weights
from ..formats.errors import StrPath
from ..formats.gguf.header import Header
from ..formats.gguf.weights import Weight
from ..formats.hub.resolve import names_gguf, prefer_checkpoint, resolve_checkpoint, resolve_gguf
from ..formats.target.file import TargetFile, read_target


@dataclass(frozen=True)
class PairedTarget:
    """`tables()` gives the embedding and the head. For a hub id, only that downloads weights."""

    path: Path
    name: str | None
    hidden_size: int
    layer_count: int
    vocab_size: int
    tokenizer: Header
    fingerprint: str
    tables: Callable[[], dict[str, Weight]]
    files: tuple[Path, ...]
    embedding_scale: float = 1.0
    gguf: TargetFile | None = None


def load_target(name: StrPath) -> PairedTarget:
    """Read the target's description."""
    name = prefer_checkpoint(name, draft=False)
    return (
        _from_gguf(read_target(resolve_gguf(name))) if names_gguf(name) else _from_checkpoint(name)
    )


def _from_gguf(file: TargetFile) -> PairedTarget:
    tables = {"embedding": Weight.stored(file.embedding), "head": Weight.stored(file.head)}
    return PairedTarget(
        path=file.path,
        name=file.name,
        hidden_size=file.hidden_size,
        layer_count=file.layer_count,
        vocab_size=file.vocab_size,
        tokenizer=file.header,
        fingerprint=file.fingerprint(),
        tables=lambda: tables,
        files=file.paths,
        embedding_scale=file.embedding_scale,
        gguf=file,
    )


def _from_checkpoint(name: StrPath) -> PairedTarget:
    location = resolve_checkpoint(name, weights=False)
    model = open_causal_lm(location, read_config(location))

    @cache
    def tables() -> dict[str, Weight]:
        weights = model.weights(read_weights(resolve_checkpoint(name)))
        return {
            "embedding": weights["embedding"],
            "head": weights.get("head", weights["embedding"]),
        }

    return PairedTarget(
        path=location.folder,
        name=location.model_name,
        hidden_size=model.stack.hidden_size,
        layer_count=len(model.stack.layers),
        vocab_size=model.stack.vocab_size,
        tokenizer=model.header,
        fingerprint=model.fingerprint(),
        tables=tables,
        files=location.model_files(),
    )
