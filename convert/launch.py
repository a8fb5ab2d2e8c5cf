"""The command that runs a converted file."""

import os
import shlex
from pathlib import Path

from ..formats.draft_file import is_draft, read_draft
from ..formats.errors import StrPath
from ..formats.header import read_header
from ..formats.hub import names_gguf, resolve_gguf
from ..formats.target_file import read_target
from ..validate import verdict

_PROMPT = "Why is the sky blue?"


def launch_command(output: Path, target: StrPath | None) -> str:
    """For the engine of `output`'s dialect, or for our own runtime where that would refuse it."""
    header = read_header(output)
    if not is_draft(header):
        return shlex.join(["dflash-gguf", "run", "--target", _argument(output), _PROMPT])
    file, draft = read_draft(header), _argument(output)
    base = read_target(resolve_gguf(target)) if target and names_gguf(target) else None
    model = _argument(base.path) if base else "TARGET.gguf"
    guesses = file.spec.block_size - (not (file.spec.markov and file.spec.sample_from_anchor))
    server = ["llama-server", "-m", model, "-md", draft, "--spec-type"]
    commands = {
        "llama.cpp": [*server, f"draft-{file.spec.variant}", "--spec-draft-n-max", str(guesses)],
        "ik": [*server, f"{file.spec.variant}:n_max={guesses}"],
        "buun": [*server, "dflash"],
        "lucebox": ["dflash_server", model, "--draft", draft],
    }
    if verdict(file.dialect, file.spec, file.dialect, base).status == "refused":
        return shlex.join(["dflash-gguf", "run", "--target", model, "--draft", draft, _PROMPT])
    return shlex.join(commands[file.dialect])


def _argument(path: Path) -> str:
    """A name that starts with a dash must not read as a flag."""
    name = os.fspath(path)
    return f"./{name}" if name.startswith("-") else name
