"""A local path or a Hugging Face id in, files on disk out."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from .errors import DFlashError, StrPath
from .files import user_path
from .quant_tags import NoSuchTag, gguf_models, pick_gguf
from .splits import split_names

CONFIG_FILE = "config.json"
CARD_FILE = "README.md"
MASK_FILE = "mask_embedding.pt"
SAFETENSORS = ".safetensors"
PICKLES = (".bin", ".pt", ".pth")
# What trainers leave beside the weights.
TRAINING_STATE = re.compile(r"optimizer|rng_state|scaler|scheduler|training_")

_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,95}"
REPO = rf"{_NAME}/{_NAME}"
# Each may have the prefix that Ollama needs. The second is as llama.cpp's -hf takes it.
_HUB_ID = re.compile(rf"(?:hf\.co/)?({REPO})((?:/[^/.][^/]*)*)/?")
_TAGGED = re.compile(rf"(?:hf\.co/)?({REPO})(?::({_NAME}))?")
_SNAPSHOT = re.compile(r".*/models--([^/]+)/snapshots/([0-9a-f]{40})(/.*)?")
_DESCRIPTIONS = (".json", ".jinja")
_WEIGHTS = (SAFETENSORS, *PICKLES)


@dataclass(frozen=True)
class Location:
    """A checkpoint on disk. `name` and `revision` say where it came from, without a local path."""

    folder: Path
    config: Path
    # The weight file or index that the user named, if any.
    weights: Path | None
    name: str
    revision: str | None

    @property
    def model_name(self) -> str:
        """`name` without its owner, fit for a file name."""
        return self.name.split("/", 1)[-1].replace("/", "-")

    def model_files(self) -> tuple[Path, ...]:
        """The files of the checkpoint, which no output may replace."""
        found = (path for path in self.folder.glob("*") if path.suffix in _DESCRIPTIONS + _WEIGHTS)
        return (self.config, *([self.weights] if self.weights else []), *found)


def names_gguf(name: StrPath) -> bool:
    """Whether `name` means a GGUF, going by its ending or tag, or else by its content."""
    if os.fspath(name).lower().endswith(".gguf") or (remote_repo(name) and ":" in os.fspath(name)):
        return True
    try:
        path = user_path(name)
        if path.is_file():
            with path.open("rb") as file:
                return file.read(4) == b"GGUF"
    except (OSError, ValueError):
        pass
    return False


def remote_gguf(name: StrPath) -> tuple[str, str] | None:
    """The repository and the file, if `name` means `owner/repo/file.gguf` and no local path."""
    remote = _remote(name)
    if remote and remote[1].lower().endswith(".gguf") and not Path(name).parent.is_dir():
        return remote
    return None


def remote_repo(name: StrPath) -> tuple[str, str | None] | None:
    """The repository and the tag, if `name` means `owner/repo[:TAG]` and no local path."""
    found = _TAGGED.fullmatch(os.fspath(name))
    if not found or os.path.lexists(name) or found[0].lower().endswith(".gguf"):
        return None
    return found[1], None if found[2] == "latest" else found[2]


def names_checkpoint(name: StrPath) -> bool:
    """Whether `name` is a local checkpoint, or `owner/repo/folder`."""
    if names_gguf(name) or remote_repo(name):
        return False
    path = user_path(name)
    is_part = path.suffix in (".json", *_WEIGHTS) and os.path.isfile(path)  # noqa: PTH113
    return is_part or os.path.lexists(path / CONFIG_FILE) or _remote(name) is not None


def means_checkpoint(name: StrPath, *, draft: bool = False) -> bool:
    """Whether `name` is a checkpoint, or a repository with one and with no GGUF for its tag."""
    if not (remote := remote_repo(name)):
        return names_checkpoint(name)
    repo, tag = remote
    files = _list_files(name, repo, None)
    if not (models := gguf_models(files)):
        return True
    try:
        pick_gguf(name, models, tag, draft)
    except NoSuchTag:
        return _has_weights(files)
    return False


def prefer_checkpoint(name: StrPath, revision: str | None = None, *, draft: bool) -> StrPath:
    """`name` as it is, unless it is `owner/repo` with only GGUFs: then that of the one it means."""
    repo, tag = remote_repo(name) or (None, None)
    if repo and not tag:
        files = _list_files(name, repo, revision)
        if (models := gguf_models(files)) and not _has_weights(files):
            return f"{repo}/{pick_gguf(name, models, None, draft)}"
    return name


def find_gguf(name: StrPath, revision: str | None = None, *, draft: bool = False) -> StrPath:
    """`owner/repo[:TAG]` as `owner/repo/file.gguf`, and any other name as it is."""
    if not (remote := remote_repo(name)):
        return name
    repo, tag = remote
    if models := gguf_models(_list_files(name, repo, revision)):
        return f"{repo}/{pick_gguf(name, models, tag, draft)}"
    fix = f"If it is a checkpoint, convert it first: `dflash-gguf convert {repo}`."
    raise DFlashError(name, "that repository has no GGUF", fix)


def resolve_gguf(name: StrPath, revision: str | None = None, *, draft: bool = False) -> Path:
    """A local path as it is; a file on the hub downloaded, with all its splits."""
    remote = remote_gguf(find_gguf(name, revision, draft=draft))
    if not remote:
        _refuse_revision(name, revision)
        return user_path(name)
    from huggingface_hub import hf_hub_download

    repo, file = remote
    files = split_names(file) or [file]
    with hub_errors(name, revision):
        paths = [hf_hub_download(repo, part, revision=revision) for part in files]
    return Path(paths[0])


def resolve_checkpoint(
    name: StrPath, revision: str | None = None, *, weights: bool = True
) -> Location:
    """A folder, a file in it, or `owner/repo[/folder]`, whose weights come too if `weights`."""
    if remote := _remote(name):
        with hub_errors(name, revision):
            path = _download(*remote, revision, weights)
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


def origin_of(path: Path) -> tuple[str, str | None]:
    """The id and commit of something in the hub's cache; of anything else, its bare name."""
    if snapshot := _SNAPSHOT.fullmatch(path.absolute().as_posix()):
        return snapshot[1].replace("--", "/") + (snapshot[3] or ""), snapshot[2]
    return path.name, None


def _remote(name: StrPath) -> tuple[str, str] | None:
    """The repository and the path in it, if `name` reads as an id and is no local file."""
    found = _HUB_ID.fullmatch(os.fspath(name))
    if not found or os.path.lexists(name):
        return None
    return found[1], found[2].lstrip("/")


def _list_files(name: StrPath, repo: str, revision: str | None) -> list[str]:
    """A repository's files. With the hub out of reach, those in its cache."""
    from huggingface_hub import HfApi, constants

    with hub_errors(name, revision):
        try:
            return HfApi().list_repo_files(repo, revision=revision)
        except Exception:
            folder = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")
            ref = folder / "refs" / (revision or "main")
            commit = ref.read_text() if ref.is_file() else revision
            if not commit or not (snapshot := folder / "snapshots" / commit).is_dir():
                raise
    return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")]


def _has_weights(files: list[str]) -> bool:
    # Many repositories of GGUFs keep the config alone.
    return CONFIG_FILE in files and any("/" not in f and f.endswith(_WEIGHTS) for f in files)


def _refuse_revision(name: StrPath, revision: str | None) -> None:
    if revision is not None:
        cause = "--revision applies to a Hugging Face id, but this is a local path"
        raise DFlashError(name, cause, "Leave the flag out.")


def _download(repo: str, folder: str, revision: str | None, weights: bool) -> Path:
    from huggingface_hub import HfApi, hf_hub_download

    prefix = f"{folder}/" if folder else ""
    # The config comes alone first: that request says why a repository is out of reach.
    local = Path(hf_hub_download(repo, prefix + CONFIG_FILE, revision=revision)).parent
    commit = local.parents[prefix.count("/") - 1].name if prefix else local.name

    try:
        listed = HfApi().list_repo_files(repo, revision=commit)
    except Exception:
        # Offline, with the config from the cache: the rest should be there too.
        if not weights or any(path.suffix in _WEIGHTS for path in local.iterdir()):
            return local
        raise
    files = [path for path in map(PurePosixPath, listed) if path.parent == PurePosixPath(folder)]
    endings = (SAFETENSORS,) if any(path.suffix == SAFETENSORS for path in files) else PICKLES
    for path in files:
        is_weight = path.suffix in endings and not TRAINING_STATE.match(path.name)
        comes_with_weights = is_weight or path.name in (MASK_FILE, CARD_FILE)
        if path.suffix in _DESCRIPTIONS or (weights and comes_with_weights):
            hf_hub_download(repo, str(path), revision=commit)
    return local


@contextmanager
def hub_errors(name: StrPath, revision: str | None) -> Iterator[None]:
    """Turn a failed request about `name` into a `DFlashError`."""
    from huggingface_hub import errors

    log_in = "log in with `hf auth login`"
    try:
        yield
    except errors.GatedRepoError as error:
        cause = f"this model is gated ({error.response.status_code})"
        fix = f"Accept its terms on its page, then {log_in}."
    except errors.RevisionNotFoundError:
        cause, fix = f"it has no revision {revision!r}", "Give a branch, a tag or a commit."
    except errors.HFValidationError:
        cause, fix = "it is neither a local path nor a Hugging Face id", "Check the spelling."
    except errors.RepositoryNotFoundError as error:
        status = error.response.status_code
        cause = f"there is no such local path, and Hugging Face knows no such model ({status})"
        fix = f"Check the spelling; for a private model, {log_in}."
    except errors.RemoteEntryNotFoundError:
        cause = "that repository has no such file or checkpoint"
        fix = "Name a checkpoint as owner/repo[/folder], a GGUF as owner/repo/file.gguf or :TAG."
    except Exception as error:  # the HTTP library's errors differ between hub versions
        # The hub reports a refusal as a cache miss, with the real reason chained to it.
        reason = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__ or error
        if isinstance(reason, errors.HfHubHTTPError):
            status = reason.response.status_code
            cause = f"it is no local path, and Hugging Face answered {status}"
            busy = status == 429 or status >= 500
            fix = "Try again later." if busy else f"Check the spelling, or {log_in}."
        elif isinstance(error, OSError) and error.errno in (
            errno.ENOSPC,
            errno.EACCES,
            errno.EROFS,
        ):
            cause = f"the download cannot be stored ({error.strerror})"
            fix = "Set HF_HOME to a writable folder with enough room."
        else:
            cause = (
                f"it is no local path, and Hugging Face cannot be reached ({type(reason).__name__})"
            )
            fix = "Check the network, or download the model and give its path."
    else:
        return
    raise DFlashError(name, cause, fix)
