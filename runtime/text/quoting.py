"""Keeping the names of control tokens in messages from becoming those tokens."""

import re
import secrets
from typing import Any
from weakref import WeakKeyDictionary

from ..target.model import LanguageModel
from .families import GPT_OSS, family_of

# The text on either side of this is tokenized apart. No client can guess it, and no template
# escapes it.
BREAK = f"_{secrets.token_hex(8)}_"

_patterns: WeakKeyDictionary[LanguageModel, re.Pattern[str]] = WeakKeyDictionary()


def control_names(target: LanguageModel) -> re.Pattern[str]:
    """Matches the first character of each such name."""
    if target not in _patterns:
        model = target.weights
        names = {
            model.piece(token, special=True).decode(errors="replace")
            for token in range(model.vocab_size)
            if target.is_control(token)
        }
        if family_of(target.file.chat_template or "") is GPT_OSS:
            # libllama gives these text, though they delimit its messages.
            names.update(GPT_OSS.signs, GPT_OSS.markers)
        listed = "|".join(re.escape(name) for name in names if len(name) > 1)
        firsts = re.escape("".join({name[0] for name in names if name}))
        _patterns[target] = re.compile(f"[{firsts}](?<=(?={listed}).)" if listed else "(?!)", re.S)
    return _patterns[target]


def quoted(value: Any, names: re.Pattern[str] | None) -> Any:
    """JSON data with a break inside each of `names`."""
    if names is None:
        return value
    if isinstance(value, str):
        return names.sub(rf"\g<0>{BREAK}", value)
    if isinstance(value, dict):
        return {quoted(key, names): quoted(item, names) for key, item in value.items()}
    return [quoted(item, names) for item in value] if isinstance(value, list | tuple) else value
