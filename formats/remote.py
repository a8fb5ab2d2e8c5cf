"""The header of a GGUF on the Hugging Face hub, by range requests."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from .errors import DFlashError, StrPath
from .header import Header, parse_header, read_header
from .hub import hub_errors, remote_gguf

_CONTENT_RANGE = re.compile(r"bytes (\d{1,19})-\d+/(\d{1,19})")
_TIMEOUT_SECONDS = 30


def header_reader(name: StrPath) -> Callable[[StrPath], Header]:
    """The function that reads the header of `name`, and those of its splits."""
    return read_remote_header if remote_gguf(name) else read_header


def read_remote_header(name: StrPath) -> Header:
    """Parse the header of `owner/repo/file.gguf` without downloading its weights."""
    from huggingface_hub import hf_hub_url, hf_raise_for_status
    from huggingface_hub.utils import (  # type: ignore[attr-defined]
        build_hf_headers,
        http_stream_backoff,
    )

    owner, model, file = Path(name).as_posix().split("/", 2)
    repo = f"{owner}/{model}"
    with hub_errors(name, None):
        cached = _cached_copy(repo, file)
    if cached:
        return replace(read_header(cached), path=Path(name), local=False)

    def fetch(offset: int, size: int) -> tuple[bytes, int]:
        """Up to `size` bytes from `offset`, and the size of the file."""
        wanted = {"Range": f"bytes={offset}-{offset + size - 1}", "Accept-Encoding": "identity"}
        data = bytearray()
        with (
            hub_errors(name, None),
            http_stream_backoff(
                "GET",
                hf_hub_url(repo, file),
                headers=build_hf_headers() | wanted,
                follow_redirects=True,
                timeout=_TIMEOUT_SECONDS,
            ) as response,
        ):
            hf_raise_for_status(response)
            sent = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
            if sent and int(sent[1]) == offset:
                for chunk in response.iter_raw():
                    data += chunk
                    if len(data) >= size:
                        break
                return bytes(data[:size]), int(sent[2])
        cause = "the server does not answer range requests"
        raise DFlashError(name, cause, "Download the file and give its path.")

    _, file_size = fetch(0, 1)
    return parse_header(lambda at, size: fetch(at, size)[0], file_size, Path(name), local=False)


def _cached_copy(repo: str, file: str) -> str | None:
    """The file in the hub's cache, if a download would take it from there."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(repo, file)
    if not isinstance(cached, str):
        return None
    try:
        return None if hf_hub_download(repo, file, dry_run=True).will_download else cached
    except errors.DryRunError:  # the hub is out of reach
        return cached
