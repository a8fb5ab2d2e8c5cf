"""The file that is given as the draft: a DFlash draft, or an ordinary small model."""

from collections.abc import Callable
from pathlib import Path

from .dialects import detect_dialect
from .draft_file import DraftFile, is_draft, read_draft
from .errors import StrPath
from .header import Header, read_header
from .target_file import TargetFile, read_target

ProposerFile = DraftFile | TargetFile


def read_proposer(path: StrPath, read: Callable[[Path], Header] = read_header) -> ProposerFile:
    """Read its headers through `read`. A DFlash draft's faults are listed, not raised."""
    header = read(Path(path))
    if detect_dialect(header) or is_draft(header):
        return read_draft(header)
    return read_target(path, lambda part: header if part == Path(path) else read(part))
