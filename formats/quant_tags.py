"""Which of a repository's files `owner/repo:TAG` means."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from .errors import DFlashError, StrPath
from .splits import split_names

# Without a tag, in llama.cpp's order.
_DEFAULTS = ("Q4_K_M", "Q8_0")
# Beside a quantisation's name, "imatrix" says how a model was made.
_NO_MODEL = re.compile(
    r"mmproj|^imatrix|^(?!.*[-._]I?Q\d).*[.-]imatrix\.gguf$|^(mtp|eagle3)-", re.IGNORECASE
)
# How a draft is named beside its target.
_DRAFT = re.compile(r"(^|[-._])(dflash2?|dspark)[-._]", re.IGNORECASE)
_MOST_LISTED = 12


class NoSuchTag(DFlashError):
    """None of a repository's GGUFs is of the type that was asked for."""


def gguf_models(files: Iterable[str]) -> list[str]:
    """The GGUFs that hold a language model or a draft; of a split one, the first part."""
    ggufs = (file for file in files if file.lower().endswith(".gguf"))
    firsts = {(split_names(file) or [file])[0] for file in ggufs}
    return sorted(file for file in firsts if not _NO_MODEL.search(PurePosixPath(file).name))


def pick_gguf(subject: StrPath, models: list[str], tag: str | None, draft: bool) -> str:
    """The one of `models` that has `tag` in its name. Errors are about `subject`."""
    in_role = [m for m in models if _is_draft(m) == draft] or models
    if tag is None and len(in_role) == 1:
        return in_role[0]
    for wanted in (tag,) if tag else _DEFAULTS:
        pattern = re.compile(rf"(^|[-._/]){re.escape(wanted)}[-.]", re.IGNORECASE)
        if found := [model for model in in_role if pattern.search(model)]:
            # A variant, such as UD-Q4_K_M or another dialect, only adds words to the name.
            plainest = min(found, key=lambda model: len(_words(model)))
            if all(_words(plainest) <= _words(model) for model in found):
                return plainest
            raise DFlashError(subject, f"several files are {wanted}", _choose_from(found))
    cause = f"that repository has no {tag or ' or '.join(_DEFAULTS)} file"
    raise NoSuchTag(subject, cause, _choose_from(in_role))


def _is_draft(model: str) -> bool:
    return _DRAFT.search(PurePosixPath(model).name) is not None


def _words(model: str) -> set[str]:
    name = re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", PurePosixPath(model).name.lower())
    return set(re.split(r"[-.]", name))


def _choose_from(models: list[str]) -> str:
    more = ", ..." if models[_MOST_LISTED:] else ""
    return f"Name one as owner/repo/FILE: {', '.join(models[:_MOST_LISTED])}{more}."
