"""Which of a repository's files `owner/repo:TAG` means."""

import re
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import PurePosixPath

from ..draft.other_ggufs import EAGLE, HEADS, IMATRIX, MTP_HEAD, PROJECTOR, OtherKind
from ..errors import DFlashError, StrPath
from ..gguf.splits import split_names

KindOf = Callable[[str], OtherKind | None]

# Without a tag, in llama.cpp's order.
_DEFAULTS = ("Q4_K_M", "Q8_0")
# A head is often published in these types alone.
_HEAD_DEFAULTS = (*_DEFAULTS, "Q4_0", "BF16", "F16")
# The names that llama.cpp gives to what is published beside a model.
_BY_NAME = {
    r"^mtp-": MTP_HEAD,
    r"(?i)(^|[-._])eagle3[-._]": EAGLE,
    r"(?i)mmproj": PROJECTOR,
    # Beside a quantisation's name, "imatrix" says how a model was made.
    r"(?i)^imatrix|^(?!.*[-._]I?Q\d).*[.-]imatrix\.gguf$": IMATRIX,
}
# Whole models have these words in their paths too, so only the header can tell.
_DOUBTFUL = re.compile(r"(?i)mtp|nextn|eagle|assistant|lora|adapter|vocab|vision|imatrix|\bple\b")
# How a draft is named beside its target.
_DRAFT = re.compile(r"(^|[-._])(dflash2?|dspark)[-._]", re.IGNORECASE)
_MOST_LISTED = 12


class NoSuchTag(DFlashError):
    """None of a repository's models is of the type that was asked for."""


def ggufs_among(files: Iterable[str]) -> list[str]:
    """Of a split one, the first part."""
    ggufs = (file for file in files if file.lower().endswith(".gguf"))
    return sorted({(split_names(file) or [file])[0] for file in ggufs})


def pick_gguf(
    subject: StrPath, ggufs: list[str], tag: str | None, draft: bool, read_kind: KindOf
) -> str:
    """The model among `ggufs` that has `tag` in its name. Errors are about `subject`.

    For a `draft`, a head serves where no model does. `read_kind` costs a request, so it is asked
    only about a doubtful file that would be chosen.
    """
    others = {file: kind for file in ggufs if (kind := _kind_by_name(file))}

    def is_model(file: str) -> bool:
        if _DOUBTFUL.search(file) and (kind := read_kind(file)):
            others[file] = kind
        return file not in others

    models = [file for file in ggufs if file not in others]
    in_role = [model for model in models if named_like_a_draft(model) == draft] or models
    for wanted in (tag,) if tag else _DEFAULTS:
        found = sorted(_tagged(in_role, wanted), key=lambda file: (len(_words(file)), len(file)))
        if plainest := next(filter(is_model, found), None):
            # A variant, such as UD-Q4_K_M or another dialect, only adds words to the name.
            if not any(is_model(file) for file in found if not _words(plainest) <= _words(file)):
                return plainest
            listed = sorted(set(found) - set(others))
            raise DFlashError(subject, f"several files are {wanted}", _choose_from(listed))
    if not tag and len(only := list(islice(filter(is_model, in_role), 2))) == 1:
        return only[0]
    if draft and (head := _best_head(others, tag)):
        return head
    raise _no_such_tag(subject, tag, draft, [m for m in in_role if m not in others], others)


def pick_head(ggufs: list[str], tag: str | None) -> str | None:
    """The file that is named like a head, with `tag` in its name if one is given."""
    return _best_head({file: kind for file in ggufs if (kind := _kind_by_name(file))}, tag)


def _best_head(kinds: dict[str, OtherKind], tag: str | None) -> str | None:
    """An MTP head comes first, since it was trained with its model."""
    for kind in HEADS:
        heads = sorted((file for file in kinds if kinds[file] == kind), key=len)
        found = [file for t in ((tag,) if tag else _HEAD_DEFAULTS) for file in _tagged(heads, t)]
        if best := found or (heads if not tag else None):
            return best[0]
    return None


def _no_such_tag(
    subject: StrPath, tag: str | None, draft: bool, models: list[str], others: dict[str, OtherKind]
) -> NoSuchTag:
    """If the name could have meant a file that is no model, say what that file is."""
    meant = _tagged(others, tag) if tag else []
    if models and not meant:
        cause = f"that repository has no {tag or ' or '.join(_DEFAULTS)} file"
        return NoSuchTag(subject, cause, _choose_from(models))
    file = (meant or list(others))[0]
    kind, missing = others[file], f"{tag} model" if models else "model"
    fix = _choose_from(models) if models and not draft else kind.fix
    return NoSuchTag(subject, f"that repository has no {missing}: {file} is {kind.called}", fix)


def _kind_by_name(file: str) -> OtherKind | None:
    name = PurePosixPath(file).name
    return next((kind for pattern, kind in _BY_NAME.items() if re.search(pattern, name)), None)


def _tagged(files: Iterable[str], tag: str) -> list[str]:
    return [file for file in files if re.search(rf"(?i)(^|[-._/]){re.escape(tag)}[-.]", file)]


def named_like_a_draft(model: str) -> bool:
    """Whether its name says DFlash or DSpark."""
    return _DRAFT.search(PurePosixPath(model).name) is not None


def _words(model: str) -> set[str]:
    name = re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", PurePosixPath(model).name.lower())
    return set(re.split(r"[-.]", name))


def _choose_from(models: list[str]) -> str:
    more = ", ..." if models[_MOST_LISTED:] else ""
    return f"Name one as owner/repo/FILE: {', '.join(models[:_MOST_LISTED])}{more}."
