"""Deciding every key and tensor of the output, before a byte is written."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..formats.checkpoint.causal_lm import CausalLM
from ..formats.checkpoint.model_card import card_entries
from ..formats.checkpoint.weight_files import read_weights
from ..formats.draft.dialects import Dialect
from ..formats.errors import DFlashError
from ..formats.gguf.entries import Entry
from ..formats.gguf.tokenizer_keys import TOKENS
from ..formats.gguf.writer import Planned, general_entries, with_scale_beside
from ..formats.target.file import read_target
from .engine_limits import check_written
from .pairing import TABLES
from .source import SourceDraft
from .target import PairedTarget
from .types import DEFAULT_TYPE, RECIPES


@dataclass(frozen=True)
class Plan:
    """A file to write. `name` is its default name, and it must replace none of `inputs`.

    `check` raises if the written file is unusable.
    """

    name: str
    entries: dict[str, Entry]
    tensors: list[Planned]
    inputs: tuple[Path, ...]
    check: Callable[[Path], object]


def plan_target(model: CausalLM, type: str | None) -> Plan:
    """A Llama or Qwen3 target."""
    type = type or DEFAULT_TYPE
    recipe, depth = RECIPES[type], len(model.stack.layers)
    weights = model.weights(read_weights(model.location))
    tied = {} if "head" in weights else {"embedding": "head"}
    tensors = [
        Planned(
            model.tensor_name(role), weight, recipe.type_of(tied.get(role, role), weight, depth)
        )
        for role, weight in weights.items()
    ]
    general = card_entries(model.location.folder) | general_entries(recipe.file_type)
    name = f"{model.location.model_name}-{type}.gguf"
    return Plan(
        name, model.header.entries | general, tensors, model.location.model_files(), read_target
    )


def plan_draft(
    draft: SourceDraft, target: PairedTarget | None, dialect: Dialect, type: str | None
) -> Plan:
    """A draft. Without `type`, tensors that come from a GGUF keep their bytes."""
    spec = draft.spec
    tokenizer = target.tokenizer if target else draft.header
    if dialect.has_tokenizer and not (tokenizer and TOKENS in tokenizer.entries):
        cause = f"the {dialect.name} dialect needs the target's tokenizer"
        raise DFlashError(draft.path, cause, "Give the target with --target.")
    if spec.vocab_size and spec.mask_token_id >= spec.vocab_size:
        cause = f"the mask id {spec.mask_token_id} is outside the {spec.vocab_size} tokens"
        raise DFlashError(draft.path, cause, "Check the target, or give --mask-token-id.")
    keep = type is None and draft.header is not None
    recipe = RECIPES[type or DEFAULT_TYPE]
    borrowed = target.tables().values() if target and target.gguf else ()
    tensors = []
    for role, name in dialect.tensor_names(spec).items():
        weight = draft.weights[role]
        # Quantising a copied table again would only part it from the target's.
        unchanged = keep or (role in TABLES and weight in borrowed)
        if unchanged and weight.scale == 1:
            tensors.append(Planned(name, weight, weight.type))
        elif unchanged and dialect.applies_scale(role):
            tensors += with_scale_beside(name, weight)
        else:
            tensors.append(Planned(name, weight, recipe.type_of(role, weight, len(spec.layers))))
    general = {**draft.card, **general_entries(None if keep else recipe.file_type, draft.header)}
    entries = dialect.metadata(spec, draft.provenance, tokenizer)
    entries |= {key: entry for key, entry in general.items() if key not in entries}
    if draft.header:
        parts = [draft.path.stem, dialect.name, type]
    else:
        fork = None if dialect.name == "llama.cpp" else dialect.name
        parts = [draft.provenance.name, fork, type or DEFAULT_TYPE]
    inputs = draft.files + (target.files if target else ())
    check = partial(check_written, target=target, engine=dialect.name)
    return Plan("-".join(filter(None, parts)) + ".gguf", entries, tensors, inputs, check)
