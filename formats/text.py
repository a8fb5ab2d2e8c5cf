"""Text and JSON as editors and shells save them."""

import codecs
import json
import re
from pathlib import Path

from . import limits
from .errors import DFlashError, StrPath
from .files import explain_placeholder, read_start

MAX_CONFIG_BYTES = 16 << 20
MAX_JSON_DEPTH = 64

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Closing marks are optional, so that an unclosed string or comment is scanned only once.
_STRING = r'"(?:[^"\\]++|\\.)*+"?'
_COMMENT = re.compile(rf"{_STRING}|//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"{_STRING}|,(?=\s*+[\]}}])", re.DOTALL)
_JSON_FIX = "Correct the file, or download it again."


def decode_text(data: bytes, subject: StrPath) -> str:
    """UTF-8, UTF-16 or UTF-32 as text, without its byte-order mark and with `\\n` line ends."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    if encoding is None:
        encoding = "utf-8"
        if b"\0" in data:
            # Unmarked UTF-16: the zero is the high half of a Latin character.
            encoding = "utf-16-be" if data[::2].count(0) > data[1::2].count(0) else "utf-16-le"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        cause = f"byte {error.start} is not valid {encoding.upper()}"
        raise DFlashError(subject, cause, "Save it as UTF-8 text.") from None
    if "\0" in text:
        raise DFlashError(subject, "it holds binary data, not text", "Save it as UTF-8 text.")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def parse_json(text: str, subject: StrPath) -> dict[str, object]:
    """A JSON object. Comments and trailing commas pass; a key with two values does not."""

    def unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
        merged = dict(pairs)
        if len(merged) < len(pairs):
            for key, value in pairs:
                if merged[key] != value:
                    cause = f"the key {key[:80]!r} is given twice, with different values"
                    raise DFlashError(subject, cause, "Remove the wrong one.")
        return merged

    # Parsed, a value takes far more memory than its text, so they are counted first.
    if sum(map(text.count, '[{,"/')) > limits.ARRAY_ITEMS:
        raise DFlashError(subject, "it holds too many values to be a model's JSON", _JSON_FIX)
    too_deep = DFlashError(subject, f"it nests deeper than {MAX_JSON_DEPTH} levels", _JSON_FIX)
    try:
        try:
            value = json.loads(text, object_pairs_hook=unique)
        except json.JSONDecodeError:
            strict = _TRAILING_COMMA.sub(_blank, _COMMENT.sub(_blank, text))
            value = json.loads(strict, object_pairs_hook=unique, strict=False)
    except ValueError as error:
        cause = f"it is not valid JSON ({error})" if text.strip() else "it is empty"
        raise DFlashError(subject, cause, _JSON_FIX) from None
    except RecursionError:
        raise too_deep from None
    if not isinstance(value, dict):
        raise DFlashError(subject, "it does not hold a JSON object", _JSON_FIX)
    if _too_deep(value):
        raise too_deep
    return value


def read_text(path: Path, limit: int = MAX_CONFIG_BYTES) -> str:
    """A downloaded text file of at most `limit` bytes."""
    data = read_start(path, limit + 1)
    if len(data) > limit:
        cause = f"it is over the limit of {limit >> 20} MiB for such a file"
        raise DFlashError(path, cause, "Check that this is the right file.")
    if placeholder := explain_placeholder(data):
        raise DFlashError(path, *placeholder)
    return decode_text(data, path)


def read_json(path: Path, limit: int = MAX_CONFIG_BYTES) -> dict[str, object]:
    """The JSON object in a file of at most `limit` bytes."""
    return parse_json(read_text(path, limit), path)


def _blank(match: re.Match[str]) -> str:
    """Keep strings; turn the rest to spaces, so that error positions still hold."""
    found = match.group()
    return found if found.startswith('"') else re.sub(r"[^\n]", " ", found)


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
