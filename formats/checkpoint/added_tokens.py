"""A tokenizer's added and named tokens, gathered from the files that transformers reads."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from ..text import read_json
from .config import Config
from .other_checkpoints import ELSEWHERE

_DECODER = "added_tokens_decoder"
_EXTRA_KEYS = ("extra_special_tokens", "additional_special_tokens")
# What each class calls its special tokens where the files do not say.
_END_OF_TEXT = "<|endoftext|>"
_CLASS_DEFAULTS = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END_OF_TEXT),
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END_OF_TEXT),
}
# These take all of the tokenizer from `tokenizer.json`.
_PLAIN_CLASSES = ("", "PreTrainedTokenizer", "TokenizersBackend")
# A login that was saved with the settings by mistake must not end up in the vocabulary.
_LOGINS = ("auth_token", "access_token", "api_token", "hf_token", "hub_token")
_SAVE_AGAIN = "Load the tokenizer in transformers, check its ids, and save it again."


@dataclass(frozen=True)
class AddedToken:
    """A token that is matched whole, before text is split. `entry` is what a file says of it."""

    text: str
    id: int | None
    special: bool
    entry: Config

    @property
    def normalized(self) -> bool:
        """Whether it is sought in the text that the normalizer makes."""
        return self.entry.flag("normalized", not self.special)


def optional_json(path: Path) -> Config:
    """A file that a checkpoint need not have."""
    return Config(path, read_json(path) if os.path.lexists(path) else {})


def read_settings(folder: Path, model_config: Config) -> Config:
    """`tokenizer_config.json`. In the older layout, `special_tokens_map.json` overrides it."""
    settings = optional_json(folder / "tokenizer_config.json")
    if _DECODER not in settings:
        older = optional_json(folder / "special_tokens_map.json")
        settings = settings.with_values(**{key: older.raw(key) for key in older.names()})
    usual = "Qwen2Tokenizer" if model_config.text("model_type", "") == "qwen3" else ""
    name = settings.text("tokenizer_class", "") or model_config.text("tokenizer_class", usual)
    settings = settings.with_values(tokenizer_class=name)
    if tokenizer_class(settings) not in (*_CLASS_DEFAULTS, *_PLAIN_CLASSES):
        cause = f"the tokenizer's class {name[:60]} may split text in a way of its own"
        raise settings.error(cause, ELSEWHERE)
    return settings


def tokenizer_class(settings: Config) -> str:
    """The class that the settings name, without its old suffix."""
    return settings.text("tokenizer_class", "").removesuffix("Fast")


def named_tokens(settings: Config) -> dict[str, AddedToken]:
    """Such as `bos_token`, by that name. A chat template has a variable for each."""
    defaults = _CLASS_DEFAULTS.get(tokenizer_class(settings), {})
    named: dict[str, object] = {k: text for k, text in defaults.items() if not settings.is_null(k)}
    named |= {key: settings.raw(key) for key in settings.names() if key.endswith("_token")}
    if isinstance(extra := settings.raw(_EXTRA_KEYS[0]), dict):
        named |= extra
    return {
        name: _special(settings, value)
        for name, value in named.items()
        if value and isinstance(value, str | dict) and not name.endswith(_LOGINS)
    }


def read_added_tokens(
    file: Config, settings: Config, vocab: Mapping[str, int], size: int
) -> dict[int, AddedToken]:
    """By id. transformers gives each new text the next id, whichever the files state."""
    tokens: dict[str, AddedToken] = {}
    ids = dict(vocab)
    stored = [_stated(entry, entry.integer("id", low=0)) for entry in file.objects("added_tokens")]
    for place, token in enumerate([*stored, *_of_settings(file, settings)]):
        index = ids.get(token.text, len(ids))
        if index >= size and place >= len(stored) and (token.id or size) >= size:
            continue  # Such as a padding token that was named in training. The model has no row.
        if token.id not in (None, index):
            cause = f"it gives {token.text[:40]!r} the id {token.id}, and transformers {index}"
            raise token.entry.error(cause, _SAVE_AGAIN)
        ids[token.text] = index
        if known := tokens.get(token.text):
            # A token that is only named keeps the settings that it was listed with.
            special = known.special or token.special
            token = replace(known if token.id is None else token, special=special)
        tokens[token.text] = token
    return {ids[text]: token for text, token in tokens.items()}


def _of_settings(file: Config, settings: Config) -> Iterator[AddedToken]:
    """What the other files add to `tokenizer.json`, in the order that transformers adds it."""
    if _DECODER in settings:
        decoder = settings.section(_DECODER)
        if not all(key.isdecimal() and len(key) < 10 for key in decoder.names()):
            raise settings.error(f"the keys of {_DECODER} are not all ids", _SAVE_AGAIN)
        listed = [_stated(decoder.section(key), int(key)) for key in decoder.names()]
    else:
        older = optional_json(file.path.with_name("added_tokens.json"))
        stored = {entry.text("content") for entry in file.objects("added_tokens")}
        listed = [
            AddedToken(text, older.integer(text, low=0), False, older.section())
            for text in older.names()
            if text not in stored
        ]
    yield from sorted(listed, key=lambda token: token.id or 0)
    named = named_tokens(settings)
    usual = [f"{kind}_token" for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    yield from (named[name] for name in dict.fromkeys([*usual, *named]) if name in named)
    for key in _EXTRA_KEYS:
        if isinstance(extra := settings.raw(key), list):
            yield from (_special(settings, value) for value in extra if value)
            return


def _stated(entry: Config, index: int) -> AddedToken:
    return AddedToken(entry.text("content"), index, entry.flag("special", False), entry)


def _special(settings: Config, value: object) -> AddedToken:
    entry = Config(settings.path, value if isinstance(value, dict) else {"content": value})
    return AddedToken(entry.text("content"), None, True, entry)
