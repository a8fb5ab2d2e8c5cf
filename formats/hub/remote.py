"""The header of a GGUF on the Hugging Face hub, by range requests."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ..errors import DFlashError, StrPath
from ..gguf.header import Header, parse_header, read_header
from .client import cached_copy, hub_errors, request_timeout
from .model_ref import ModelRef

_CONTENT_RANGE = re.compile(r"bytes (\d{1,19})-\d+/(\d{1,19})")


def header_reader(name: StrPath) -> Callable[[StrPath], Header]:
    """The function that reads the header of `name`, and those of its splits."""
    ref = ModelRef.parse(name)
    return read_remote_header if ref and ref.is_gguf else read_header


def read_remote_header(name: StrPath) -> Header:
    """Parse the header of `owner/repo/file.gguf` without downloading its weights."""
    ref = ModelRef.parse(name)
    assert ref
    return fetch_header(ref)


def fetch_header(ref: ModelRef) -> Header:
    """From the hub's cache, if the file is there."""
    from huggingface_hub import hf_hub_url, hf_raise_for_status
    from huggingface_hub.utils import (  # type: ignore[attr-defined]
        build_hf_headers,
        http_stream_backoff,
    )

    if cached := cached_copy(ref):
        return replace(read_header(cached), path=Path(ref.name), local=False)

    def fetch(offset: int, size: int) -> tuple[bytes, int]:
        """Up to `size` bytes from `offset`, and the size of the file."""
        wanted = {"Range": f"bytes={offset}-{offset + size - 1}", "Accept-Encoding": "identity"}
        data = bytearray()
        with (
            hub_errors(ref),
            http_stream_backoff(
                "GET",
                hf_hub_url(ref.repo, ref.path, revision=ref.revision),
                headers=build_hf_headers() | wanted,
                follow_redirects=True,
                timeout=request_timeout(),
                retry_on_exceptions=(),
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
        raise DFlashError(ref.name, cause, "Download the file and give its path.")

    _, file_size = fetch(0, 1)
    return parse_header(lambda at, size: fetch(at, size)[0], file_size, Path(ref.name), local=False)
