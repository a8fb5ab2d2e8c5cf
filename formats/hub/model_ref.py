"""A model's name on Hugging Face, parsed once."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

from ..errors import StrPath
from ..gguf.splits import split_names

# As a draft's name, it leaves the guessing to the lookup, also where the target has a head.
NO_DRAFT = "none"

_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,95}"
REPO = rf"{_NAME}/{_NAME}"
# The host is the prefix that Ollama needs, and the tag is as llama.cpp's -hf takes it.
_REF = re.compile(
    rf"(?:(?:hf|huggingface)\.co/)?(?P<repo>{REPO})"
    rf"(?::(?P<tag>{_NAME})|(?P<path>(?:/[^/.][^/]*)*)/?)"
)


@dataclass(frozen=True)
class ModelRef:
    """`owner/repo`, `owner/repo:TAG` or `owner/repo/path`. Errors are about `name`."""

    name: str
    repo: str
    # A file or a folder in the repository.
    path: str = ""
    tag: str | None = None
    revision: str | None = None

    @staticmethod
    def parse(name: StrPath, revision: str | None = None) -> "ModelRef | None":
        """None if `name` means a local path, as it does wherever there is one."""
        text = name.as_posix() if isinstance(name, PurePath) else os.fspath(name)
        found = _REF.fullmatch(text)
        if not found or os.path.lexists(text):
            return None
        path, tag = (found["path"] or "").lstrip("/"), found["tag"]
        is_file = not tag and text.lower().endswith(".gguf")
        if is_file and (not path or os.path.isdir(Path(text).parent)):  # noqa: PTH112
            return None
        return ModelRef(text, found["repo"], path, None if tag == "latest" else tag, revision)

    @property
    def is_gguf(self) -> bool:
        """Whether it names one GGUF by its path."""
        return self.path.lower().endswith(".gguf")

    @property
    def id(self) -> str:
        """The repository and the path, however they were spelled."""
        return f"{self.repo}/{self.path}".rstrip("/")

    @property
    def untagged(self) -> str:
        """Its name without the tag."""
        return self.at(self.path).name

    @property
    def splits(self) -> list["ModelRef"]:
        """Every part of the GGUF that it names, first to last."""
        return [self.at(part) for part in split_names(self.path)] or [self]

    def at(self, path: str) -> "ModelRef":
        """`path` in the same repository, under a name that no local folder can claim."""
        ref = replace(self, path=path, tag=None)
        return replace(ref, name=ref.id if ModelRef.parse(ref.id) else f"hf.co/{ref.id}")
