"""Checkpoints that are neither a DFlash draft nor a whole model, each refused as what it is."""

import os
import re
from contextlib import suppress
from typing import NamedTuple

from ..errors import DFlashError, RoleError
from ..layout import ADAPTER_CONFIG, Location
from .config import Config
from .schemas import draft_view, is_draft_config
from .schemas.names import role_of
from .weight_files import read_weights

ELSEWHERE = "Use a published GGUF of it, or make one with llama.cpp's convert_hf_to_gguf.py."

_INSTEAD = "Here, draft with a DFlash draft or with a small model of the target's family."


class _Kind(NamedTuple):
    """`names` is a pattern of its class and model type; `keys` are those that only it has."""

    called: str
    names: str
    keys: tuple[str, ...]
    elsewhere: str = ""


_EAGLE = _Kind(
    "an EAGLE draft",
    "eagle",
    ("eagle_config",),
    "EAGLE-3 runs here as a GGUF: give llama.cpp's convert_hf_to_gguf.py this checkpoint and the "
    "target's.",
)
_MTP = _Kind(
    "a model's MTP (multi-token prediction) head",
    r"mtp(model|draftmodel|speculator|forcausallm)?\b|nextn\b",
    (),
    "It runs here as a GGUF, which llama.cpp's convert_hf_to_gguf.py makes from the whole model.",
)
_ASSISTANT = _Kind(
    "a Gemma assistant, an MTP (multi-token prediction) head",
    r"gemma\w*assistant",
    (),
    "It runs here as a GGUF, which llama.cpp's convert_hf_to_gguf.py makes.",
)
_KINDS = (
    _EAGLE,
    _MTP,
    _ASSISTANT,
    _Kind("a set of Medusa heads", "medusa", ("medusa_num_heads",)),
    _Kind("an MLP speculator", "mlp_?speculator", ()),
)


def refuse_other_heads(location: Location, config: Config) -> None:
    """Refuse the heads of other methods of speculative decoding."""
    if kind := _by_config(config) or _by_tensors(location, config):
        verb = "does not convert" if kind.elsewhere else "neither converts nor runs"
        cause = f"this is {kind.called}, which dflash-gguf {verb}"
        raise RoleError(location.folder, cause, kind.elsewhere or _INSTEAD)


def refuse_adapter(location: Location) -> None:
    """transformers applies an adapter that it finds, so the weights beside it are not the model."""
    if os.path.lexists(location.folder / ADAPTER_CONFIG):
        cause = f"it holds a PEFT adapter, such as a LoRA ({ADAPTER_CONFIG})"
        fix = (
            "Merge it into its base model with PEFT's merge_and_unload, and use the saved result. "
            "If these weights are merged already, remove that file."
        )
        raise DFlashError(location.folder, cause, fix)


def _by_config(config: Config) -> _Kind | None:
    keys = ("architectures", "model_type", "speculators_model_type")
    names = " ".join(str(config.raw(key))[:200] for key in keys).lower()
    # The last is the class of a vision model, some of which are called Eagle too.
    if re.search("dflash|dspark|lilicorr|forconditionalgeneration", names):
        return None
    for kind in _KINDS:
        if re.search(kind.names, names) or any(key in config for key in kind.keys):
            return kind
    # The authors' EAGLE-3 checkpoints call themselves Llama.
    one_layer = config.raw("num_hidden_layers") == 1 and config.raw("model_type") == "llama"
    return _EAGLE if one_layer and "draft_vocab_size" in config else None


def _by_tensors(location: Location, config: Config) -> _Kind | None:
    """A head may carry its target's config. It then has one layer, or comes with no tokenizer."""
    whole = config.raw("num_hidden_layers") != 1 and any(location.folder.glob("tokenizer*"))
    if whole or is_draft_config(draft_view(config)):
        return None
    # The weights may not be downloaded yet. Whoever needs them says what is wrong with them.
    with suppress(DFlashError):
        names = list(read_weights(location))
        roles = set(map(role_of, names))
        if "feature_norm" in roles:
            return None
        if "fc" in roles or any("midlayer." in name for name in names):
            return _EAGLE
        has_head = any(re.search(r"\b(mtp|eh_proj)\.", name) for name in names)
        if has_head and not any(re.search(r"(?<!mtp\.)layers\.0\.", name) for name in names):
            return _MTP
    return None
