"""A local path or a Hugging Face id in, files on disk out."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path, PurePosixPath

from ..draft.other_ggufs import HEADS, OtherKind, other_kind
from ..errors import CheckpointError, DFlashError, StrPath
from ..files import user_path
from ..gguf.keys import ARCHITECTURE, HIDDEN
from ..layout import (
    ADAPTER_CONFIG,
    CARD_FILE,
    CONFIG_FILE,
    DESCRIPTIONS,
    MASK_FILE,
    PICKLES,
    SAFETENSORS,
    TEMPLATES,
    TRAINING_STATE,
    WEIGHTS,
    Location,
)
from .client import HubError, NoSuchFile, cached_copy, cached_snapshot, download, list_files
from .model_ref import ModelRef
from .quant_tags import NoSuchTag, ggufs_among, named_like_a_draft, pick_gguf, pick_head
from .remote import fetch_header, header_reader

_SNAPSHOT = re.compile(r".*/models--([^/]+)/snapshots/([0-9a-f]{40})(/.*)?")


def names_gguf(name: StrPath) -> bool:
    """Whether `name` means a GGUF, going by its ending or tag, or else by its content."""
    if ref := ModelRef.parse(name):
        return ref.is_gguf or ref.tag is not None
    if os.fspath(name).lower().endswith(".gguf"):
        return True
    try:
        path = user_path(name)
        if path.is_file():
            with path.open("rb") as file:
                return file.read(4) == b"GGUF"
    except (OSError, ValueError):
        pass
    return False


def gguf_or_checkpoint(name: StrPath, *, target: StrPath | None = None) -> StrPath | None:
    """As `find_gguf`, but None for a checkpoint, which serves where no GGUF fits the name."""
    ref, draft = ModelRef.parse(name), target is not None
    if not ref:
        path = user_path(name)
        is_part = path.suffix in (".json", *WEIGHTS) and os.path.isfile(path)  # noqa: PTH113
        has_config = any(os.path.lexists(path / file) for file in (CONFIG_FILE, ADAPTER_CONFIG))
        return None if (is_part or has_config) and not names_gguf(name) else name
    if ref.path:
        return name if ref.is_gguf else None
    files = list_files(ref, lambda cached: _is_checkpoint(cached) or _has_gguf(ref, cached, draft))
    try:
        return _pick(ref, files, draft, target)
    except (NoSuchTag, CheckpointError):
        if _is_checkpoint(files) or not ggufs_among(files):
            return None
        raise


def prefer_checkpoint(name: StrPath, revision: str | None = None, *, draft: bool) -> StrPath:
    """`name` as it is, unless it is `owner/repo` with only GGUFs: then that of the one it means."""
    ref = ModelRef.parse(name, revision)
    if not ref or ref.path or ref.tag:
        return name
    files = list_files(ref, lambda cached: _is_checkpoint(cached) or _has_gguf(ref, cached, draft))
    return name if _is_checkpoint(files) or not ggufs_among(files) else _pick(ref, files, draft)


def find_gguf(
    name: StrPath,
    revision: str | None = None,
    *,
    draft: bool = False,
    target: StrPath | None = None,
) -> StrPath:
    """`owner/repo[:TAG]` as `owner/repo/file.gguf`, and a file's name as it is.

    If a `draft` is for `target`, and the repository is that model's own, it means the head there.
    """
    ref = ModelRef.parse(name, revision)
    if not ref or ref.is_gguf:
        return name
    if ref.path:
        raise CheckpointError.of(name, "it is no local file, and names no GGUF on Hugging Face")
    return _pick(ref, list_files(ref, lambda cached: _has_gguf(ref, cached, draft)), draft, target)


def head_beside(name: StrPath) -> str | None:
    """The head in the repository of `owner/repo/file.gguf`, if it has one."""
    ref = ModelRef.parse(name)
    head = ref and pick_head(ggufs_among(list_files(ref, bool)), None)
    return ref.at(head).name if ref and head else None


def resolve_gguf(
    name: StrPath,
    revision: str | None = None,
    *,
    draft: bool = False,
    target: StrPath | None = None,
) -> Path:
    """A local path as it is; a model on the hub downloaded, with all its splits.

    A head is downloaded only as the draft of a `target`.
    """
    ref = ModelRef.parse(find_gguf(name, revision, draft=draft, target=target), revision)
    if not ref:
        _refuse_revision(name, revision)
        return user_path(name)
    first, *others = map(cached_copy, ref.splits)
    if first and all(others):
        return first
    if (kind := _remote_kind(ref)) and not (target and kind in HEADS):
        raise kind.refusal(ref.name)
    first, *_ = map(download, ref.splits)
    return first


def resolve_checkpoint(
    name: StrPath, revision: str | None = None, *, weights: bool = True
) -> Location:
    """A folder, a file in it, or `owner/repo[/folder]`, whose weights come too if `weights`."""
    if ref := ModelRef.parse(name, revision):
        path = _download_checkpoint(ref, weights)
    else:
        _refuse_revision(name, revision)
        path = user_path(name)
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists can raise)
        cause = (
            "it is a broken link" if os.path.lexists(path) else "there is no such file or folder"
        )
        raise DFlashError(name, cause, "Give a checkpoint folder or a Hugging Face id.")
    # Not resolved: in the hub's cache a file is a link into a store of nameless blobs.
    folder = path if path.is_dir() else path.parent
    file = None if path.is_dir() else path
    config = folder / CONFIG_FILE
    if file and file.suffix.lower() == ".json" and not file.name.endswith(".index.json"):
        config, file = file, None
    return Location(folder, config, file, *origin_of(folder.resolve()))


def local_checkpoint(name: StrPath) -> Location | None:
    """As much of a checkpoint as is on this machine. The hub is not asked."""
    path: Path | None = user_path(name)
    if ref := ModelRef.parse(name):
        snapshot = cached_snapshot(ref)
        path = snapshot and snapshot / ref.path
    return resolve_checkpoint(path) if path and os.path.exists(path) else None  # noqa: PTH110


def origin_of(path: Path) -> tuple[str, str | None]:
    """The id and commit of something in the hub's cache; of anything else, its bare name."""
    if snapshot := _SNAPSHOT.fullmatch(path.absolute().as_posix()):
        return snapshot[1].replace("--", "/") + (snapshot[3] or ""), snapshot[2]
    return path.name, None


def _pick(ref: ModelRef, files: list[str], draft: bool, target: StrPath | None = None) -> str:
    if not (ggufs := ggufs_among(files)):
        raise CheckpointError.of(ref.name, "that repository has no GGUF", ref.untagged)
    kind_of = cache(lambda file: _remote_kind(ref.at(file)))
    picked, head = pick_gguf(ref.name, ggufs, ref.tag, draft, kind_of), pick_head(ggufs, ref.tag)
    # A small model has a head too, which is of no use to a larger one.
    if target and head and head != picked and not named_like_a_draft(picked):
        picked = head if _outline(ref.at(picked).name) == _outline(find_gguf(target)) else picked
    return ref.at(picked).name


def _outline(gguf: StrPath) -> tuple[object, object]:
    """A model's architecture and width."""
    keys = header_reader(gguf)(gguf).metadata
    return keys.get(ARCHITECTURE), keys.get(f"{keys.get(ARCHITECTURE)}{HIDDEN}")


def _has_gguf(ref: ModelRef, files: list[str], draft: bool) -> bool:
    """Whether one of `files` fits, by their names alone."""
    if ggufs := ggufs_among(files):
        with suppress(DFlashError):
            return bool(pick_gguf(ref.name, ggufs, ref.tag, draft, lambda _: None))
    return False


def _remote_kind(ref: ModelRef) -> OtherKind | None:
    """What its header shows it to be, if not a model. A damaged one is reported once it is read."""
    try:
        return other_kind([fetch_header(part) for part in ref.splits])
    except HubError:
        raise
    except DFlashError:
        return None


def _is_checkpoint(files: list[str]) -> bool:
    # Many repositories of GGUFs keep the config alone.
    has_weights = any("/" not in file and file.endswith(WEIGHTS) for file in files)
    return CONFIG_FILE in files and (has_weights or not ggufs_among(files))


def _refuse_revision(name: StrPath, revision: str | None) -> None:
    if revision is not None:
        cause = "--revision applies to a Hugging Face id, but this is a local path"
        raise DFlashError(name, cause, "Leave the flag out.")


def _download_checkpoint(ref: ModelRef, weights: bool) -> Path:
    folder = PurePosixPath(ref.path)
    # The config comes alone first: that request says why a repository is out of reach.
    try:
        local = download(replace(ref, path=str(folder / CONFIG_FILE))).parent
    except NoSuchFile:
        # An adapter has only this, and whoever reads the folder says what it is.
        return download(replace(ref, path=str(folder / ADAPTER_CONFIG))).parent
    pinned = replace(ref, revision=origin_of(local)[1])

    def inside(files: list[str]) -> list[PurePosixPath]:
        paths = map(PurePosixPath, files)
        return [path for path in paths if path.parent in (folder, folder / TEMPLATES)]

    def suffice(cached: list[str]) -> bool:
        # The config alone is no sign of an earlier download, since it has only just been fetched.
        others = [path for path in inside(cached) if path.name != CONFIG_FILE]
        return any(not weights or path.suffix in WEIGHTS for path in others)

    files = inside(list_files(pinned, suffice))
    # As in transformers, a pickle of the usual name goes before a stray safetensors file.
    prefix = "model" if any(path.name.startswith("pytorch_model") for path in files) else ""
    safe = any(path.suffix == SAFETENSORS and path.name.startswith(prefix) for path in files)
    endings = (SAFETENSORS,) if safe else PICKLES
    for path in files:
        is_weight = path.suffix in endings and not TRAINING_STATE.match(path.name)
        comes_with_weights = is_weight or path.name in (MASK_FILE, CARD_FILE)
        if path.suffix in DESCRIPTIONS or (weights and comes_with_weights):
            download(replace(pinned, path=str(path)))
    return local
