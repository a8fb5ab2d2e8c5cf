"""What `generation_config.json` says of a model: where it stops, and how to sample from it."""

from pathlib import Path
from typing import Any

from gguf import Keys

from ..errors import DFlashError, warn
from ..gguf.entries import Entry
from ..gguf.keys import F32, I32, U32
from ..gguf.tokenizer_keys import END_TOKENS
from .added_tokens import optional_json
from .config import Config

# libllama stops at these by their text, so they need no key.
KNOWN_ENDS = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>")

_END_KEYS = (Keys.Tokenizer.EOT_ID, Keys.Tokenizer.EOM_ID)
_SUPPRESS = "tokenizer.ggml.suppress_tokens"
_SAMPLING = {
    "temperature": "general.sampling.temp",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}


def read_generation_config(folder: Path, model: Config) -> Config:
    """The model's own config supplies the end tokens where this file does not."""
    try:
        generation = optional_json(folder / "generation_config.json")
    except DFlashError as error:
        fix = "Correct it or download it again: it lists the tokens that end an answer."
        raise DFlashError(error.subject, error.cause, fix) from None
    return generation.with_defaults(eos_token_id=model.raw("eos_token_id"))


def token_ids(config: Config, key: str, size: int) -> list[int]:
    """One id or a list of them. Those outside the vocabulary can never be generated."""
    value = config.raw(key)
    ids: list[Any] = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(index) is int for index in ids):
        raise config.error(f"{key} is {value!r:.80}, but must be a token id or a list of them")
    return [index for index in dict.fromkeys(ids) if 0 <= index < size]


def generation_entries(config: Config, tokens: list[str], eos: int) -> dict[str, Entry]:
    """transformers stops at every id in `eos_token_id`. A GGUF has keys for `eos` and two more."""
    ends = token_ids(config, "eos_token_id", len(tokens))
    others = [index for index in ends if index != eos and tokens[index] not in KNOWN_ENDS]
    entries = {key: Entry(U32, index) for key, index in zip(_END_KEYS, others, strict=False)}
    if rest := others[len(_END_KEYS) :]:
        entries[END_TOKENS] = Entry.of(U32, rest)
        warn(f"{config.path}: of its eos_token_id, only dflash-gguf will stop at {rest[:20]}")
    if suppressed := token_ids(config, "suppress_tokens", len(tokens)):
        entries[_SUPPRESS] = Entry.of(I32, suppressed)
    for name, key in _SAMPLING.items():
        if name in config:
            entries[key] = Entry(F32, config.number(name, zero=True))
    if "top_k" in config:
        entries["general.sampling.top_k"] = Entry(I32, config.integer("top_k", low=-1))
    return entries
