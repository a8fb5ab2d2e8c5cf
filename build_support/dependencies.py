"""Gives scikit-build-core the dependencies, which are fewer with DFLASH_GGUF_RUNTIME=0."""

import os
import sys
import tomllib
from collections.abc import Mapping
from pathlib import Path


def dynamic_metadata(settings: Mapping[str, object], project: object) -> dict[str, list[str]]:
    """From the dependency groups of pyproject.toml."""
    groups = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["dependency-groups"]
    if os.environ.get("DFLASH_GGUF_RUNTIME") == "0":
        return {"dependencies": groups["light"]}
    if sys.platform == "win32":
        sys.exit(
            "The runtime does not build on Windows. Use WSL, or set DFLASH_GGUF_RUNTIME=0 "
            "to install convert, validate and inspect alone."
        )
    return {"dependencies": groups["light"] + groups["runtime"]}


def dynamic_wheel(settings: Mapping[str, object]) -> dict[str, bool]:
    """So that an installer does not trust the list in an sdist."""
    return {"dependencies": True}
