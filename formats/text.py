"""Text and JSON as editors and shells save them."""

import io
import json
from pathlib import Path
from typing import Any

import rapidjson
import webencodings

from . import limits
from .errors import DFlashError, StrPath
from .files import explain_placeholder, read_start

MAX_CONFIG_BYTES = 16 << 20
# Of a prompt, or a file of prompts.
MAX_INPUT_BYTES = 64 << 20
MAX_JSON_DEPTH = 64

_JSON_FIX = "Correct the file, or download it again."


def decode_text(data: bytes, subject: StrPath, *, keep_line_ends: bool = False) -> str:
    """UTF-8, or UTF-16 after a byte-order mark."""
    try:
        text, _ = webencodings.decode(data, "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        raise _not_text(subject, error) from None
    if "\0" in text:
        fix = "Save it as UTF-8, or as UTF-16 with a byte-order mark, without such bytes."
        raise DFlashError(subject, "it holds zero bytes", fix)
    return text if keep_line_ends else io.StringIO(text, newline=None).read()


def parse_json(data: bytes, subject: StrPath) -> dict[str, object]:
    """A JSON object."""
    value = parse_json_value(data, subject)
    if not isinstance(value, dict):
        raise DFlashError(subject, "it does not hold a JSON object", _JSON_FIX)
    return value


def parse_json_value(data: bytes, subject: StrPath) -> object:
    """Any JSON. Comments and trailing commas pass; a key with two values does not."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise _not_text(subject, error) from None
    # Parsed, a value takes far more memory than its text, so they are counted first.
    if sum(map(text.count, '[{,"/')) > limits.ARRAY_ITEMS:
        raise DFlashError(subject, "it holds too many values to be a model's JSON", _JSON_FIX)
    too_deep = DFlashError(subject, f"it nests deeper than {MAX_JSON_DEPTH} levels", _JSON_FIX)
    try:
        value = _UniqueKeys(parse_mode=rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS)(text)
    except ValueError as error:
        raise DFlashError(subject, f"it is not valid JSON ({error})", _JSON_FIX) from None
    except KeyError as error:
        cause = f"the key {error.args[0][:80]!r} is given twice, with different values"
        raise DFlashError(subject, cause, "Remove the wrong one.") from None
    except RecursionError:
        raise too_deep from None
    if _too_deep(value):
        raise too_deep
    return value


def read_text(path: Path, limit: int = MAX_CONFIG_BYTES) -> str:
    """A text file of at most `limit` bytes."""
    return decode_text(_read(path, limit), path)


def read_json(path: Path, limit: int = MAX_CONFIG_BYTES) -> dict[str, object]:
    """The JSON object in a file of at most `limit` bytes."""
    return parse_json(_read(path, limit), path)


def _read(path: Path, limit: int) -> bytes:
    data = read_start(path, limit + 1)
    if len(data) > limit:
        cause = f"it is over the limit of {limit >> 20} MiB for such a file"
        raise DFlashError(path, cause, "Check that this is the right file.")
    if placeholder := explain_placeholder(data):
        raise DFlashError(path, *placeholder)
    return data


def _not_text(subject: StrPath, error: UnicodeDecodeError) -> DFlashError:
    cause = f"byte {error.start} is not valid {error.encoding.upper()}"
    return DFlashError(subject, cause, "Save it as UTF-8 text.")


class _UniqueKeys(rapidjson.Decoder):
    """Raises `KeyError` for a key that has two values."""

    def start_object(self) -> Any:
        return []

    def end_object(self, pairs: Any) -> dict[str, object]:
        merged = dict(pairs)
        if len(merged) < len(pairs):
            for key, value in pairs:
                if merged[key] != value:
                    raise KeyError(key)
        return merged


def _too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_JSON_DEPTH):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list)
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
    return bool(level)
