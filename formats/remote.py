"""The header of a GGUF on the Hugging Face hub, by range requests."""

import re
from collections.abc import Callable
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
    from huggingface_hub import get_session, hf_hub_url, hf_raise_for_status
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    owner, repo, file = Path(name).as_posix().split("/", 2)

    def fetch(offset: int, size: int) -> tuple[bytes, int]:
        """Up to `size` bytes from `offset`, and the size of the file."""
        wanted = {"Range": f"bytes={offset}-{offset + size - 1}", "Accept-Encoding": "identity"}
        data = bytearray()
        with (
            hub_errors(name, None),
            get_session().stream(
                "GET",
                hf_hub_url(f"{owner}/{repo}", file),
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
