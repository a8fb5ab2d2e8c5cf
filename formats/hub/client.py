"""Requests to Hugging Face. Each has a timeout, and the hub's cache answers where the hub fails."""

import errno
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import quote

from ..errors import DFlashError
from .model_ref import ModelRef

if TYPE_CHECKING:
    from huggingface_hub import HfFileMetadata

T = TypeVar("T")

# With a copy at hand, a newer revision is worth only this wait.
_PATIENCE_WITH_COPY = 3.0
# A command makes many requests. Once the hub has kept silent, copies are used without asking.
_SILENCE_SECONDS = 60
_silent_until: dict[str, float] = {}


class HubError(DFlashError):
    """The hub refused a request, or did not answer it."""


class NoSuchFile(HubError):
    """The repository is there, and the file is not."""


def cached_snapshot(ref: ModelRef) -> Path | None:
    """The repository's folder in the hub's cache, at the last commit seen of its revision."""
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE, f"models--{ref.repo.replace('/', '--')}")
    commit = ref.revision or "main"
    with suppress(OSError, ValueError):
        if (pointer := folder / "refs" / commit).is_file():
            commit = pointer.read_text().strip()
        if commit and (snapshot := folder / "snapshots" / commit).is_dir():
            return snapshot
    return None


def list_files(ref: ModelRef, suffice: Callable[[list[str]], object]) -> list[str]:
    """The repository's files. If the hub fails, those in its cache, as long as they `suffice`."""
    cached = []
    if snapshot := cached_snapshot(ref):
        cached = [p.relative_to(snapshot).as_posix() for p in snapshot.rglob("*") if p.is_file()]
    if cached and suffice(cached):
        return _try_briefly(lambda timeout: _fetch_listing(ref, timeout, retries=0)) or cached
    with hub_errors(ref):
        return _fetch_listing(ref, request_timeout(), retries=5)


def cached_copy(ref: ModelRef) -> Path | None:
    """The file in the hub's cache, unless the hub says that it has other bytes by now."""
    copy, newer = _look_up(ref)
    if not (copy and newer):
        return copy
    # This only links it into the new commit's snapshot, where it will be sought from now on.
    return download(ref) if copy.resolve().name == newer.etag else None


def download(ref: ModelRef) -> Path:
    """The file, in the snapshot of the latest commit of its revision."""
    from huggingface_hub import errors, hf_hub_download

    copy, newer = _look_up(ref)
    if copy and not newer:
        return copy
    with hub_errors(ref), _default_timeout():
        # The download would try a silent hub for minutes. It explains any other failure.
        with suppress(errors.HfHubHTTPError):
            _fetch_metadata(ref, request_timeout())
        return Path(hf_hub_download(ref.repo, ref.path, revision=ref.revision))


def request_timeout() -> float:
    """The seconds that the hub may keep silent, as `HF_HUB_ETAG_TIMEOUT` sets them."""
    from huggingface_hub import constants

    return constants.HF_HUB_ETAG_TIMEOUT


@contextmanager
def _default_timeout() -> Iterator[None]:
    """The hub asks for a Xet token with its client's timeout, and the client has none."""
    from huggingface_hub import get_session

    client = get_session()
    if (previous := client.timeout).read is not None:
        yield
        return
    client.timeout = request_timeout()
    try:
        yield
    finally:
        client.timeout = previous


def _look_up(ref: ModelRef) -> tuple[Path | None, "HfFileMetadata | None"]:
    """The cached file, and what the hub says of it if the revision has moved to another commit."""
    snapshot = cached_snapshot(ref)
    if not snapshot or not os.path.isfile(copy := snapshot / ref.path):  # noqa: PTH113
        return None, None
    pinned = snapshot.name == ref.revision
    latest = None if pinned else _try_briefly(lambda timeout: _fetch_metadata(ref, timeout))
    return copy, latest if latest and latest.commit_hash != snapshot.name else None


def _try_briefly(request: Callable[[float], T]) -> T | None:
    """For a caller with a copy to fall back on: None if the request fails."""
    from huggingface_hub import constants, errors

    if time.monotonic() < _silent_until.get(constants.ENDPOINT, 0):
        return None
    try:
        return request(min(request_timeout(), _PATIENCE_WITH_COPY))
    except errors.HfHubHTTPError:
        return None
    except Exception:  # the HTTP library's errors differ between hub versions
        _silent_until[constants.ENDPOINT] = time.monotonic() + _SILENCE_SECONDS
        return None


def _fetch_metadata(ref: ModelRef, timeout: float) -> "HfFileMetadata":
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    url = hf_hub_url(ref.repo, ref.path, revision=ref.revision)
    return get_hf_file_metadata(url, timeout=timeout)


def _fetch_listing(ref: ModelRef, timeout: float, retries: int) -> list[str]:
    """`HfApi.list_repo_files` takes no timeout. Only a busy hub is asked again."""
    from huggingface_hub import constants, hf_raise_for_status
    from huggingface_hub.utils import (  # type: ignore[attr-defined]
        build_hf_headers,
        http_backoff,
        validate_repo_id,
    )

    validate_repo_id(ref.repo)
    revision = quote(ref.revision or "main", safe="")
    url: str | None = f"{constants.ENDPOINT}/api/models/{ref.repo}/tree/{revision}?recursive=true"
    files: list[str] = []
    while url:
        response = http_backoff(
            "GET",
            url,
            headers=build_hf_headers(),
            timeout=timeout,
            max_retries=retries,
            retry_on_exceptions=(),
        )
        hf_raise_for_status(response)
        files += [item["path"] for item in response.json() if item["type"] == "file"]
        url = response.links.get("next", {}).get("url")
    return files


@contextmanager
def hub_errors(ref: ModelRef) -> Iterator[None]:
    """Turn a failed request about `ref` into a `HubError`."""
    from huggingface_hub import errors

    log_in = "log in with `hf auth login`"
    try:
        yield
    except errors.GatedRepoError as error:
        cause = f"this model is gated ({error.response.status_code})"
        fix = f"Accept its terms on its page, then {log_in}."
    except errors.RevisionNotFoundError:
        cause, fix = f"it has no revision {ref.revision!r}", "Give a branch, a tag or a commit."
    except errors.HFValidationError:
        cause, fix = "it is neither a local path nor a Hugging Face id", "Check the spelling."
    except errors.RepositoryNotFoundError as error:
        status = error.response.status_code
        cause = f"there is no such local path, and Hugging Face knows no such model ({status})"
        fix = f"Check the spelling; for a private model, {log_in}."
    except errors.RemoteEntryNotFoundError:
        cause = "that repository has no such file or checkpoint"
        fix = "Name a checkpoint as owner/repo[/folder], a GGUF as owner/repo/file.gguf or :TAG."
        raise NoSuchFile(ref.name, cause, fix) from None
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
    raise HubError(ref.name, cause, fix)
