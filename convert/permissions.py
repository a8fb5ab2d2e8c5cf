"""Keeping a converted file as private as the files that it came from."""

import os
import stat
import sys
from collections.abc import Iterable
from pathlib import Path


def permitted_mode(inputs: Iterable[Path], output: Path) -> int:
    """The widest mode for `output` that lets in nobody whom one of `inputs` keeps out."""
    if sys.platform == "win32":
        return 0o666  # There a file takes the access list of its folder.
    files = [path for path in inputs if os.path.exists(path)]  # noqa: PTH110
    needs = dict.fromkeys(files, stat.S_IRGRP | stat.S_IROTH)
    # A folder above both keeps the same people from the output.
    shared = set((output.parent.resolve() / output.name).parents)
    for path in files:
        for folder in {*path.resolve().parents, *(path.parent.resolve() / path.name).parents}:
            if folder not in shared:
                needs[folder] = stat.S_IXGRP | stat.S_IXOTH
    # A new file gets one of these groups, depending on the system and the folder.
    groups = {os.getegid(), output.parent.stat().st_gid}
    mode = 0o666
    for path, bits in needs.items():
        status = path.stat()
        if status.st_mode & bits != bits:
            same_group = status.st_mode & bits & stat.S_IRWXG and groups == {status.st_gid}
            mode &= 0o660 if same_group else 0o600
    return mode
