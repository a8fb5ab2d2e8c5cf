"""The commands that run a converted file."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from ..formats.draft.file import DraftFile, is_draft, read_draft
from ..formats.errors import StrPath, shell_word
from ..formats.gguf.header import read_header
from ..formats.hub.resolve import names_gguf, prefer_checkpoint, resolve_gguf
from ..formats.target.file import read_target
from ..validate import verdict
from ..validate.findings import OURS

ANY_TARGET = "TARGET.gguf"
_PROMPT = "Why is the sky blue?"


def launch_commands(output: Path, target: StrPath | None) -> dict[str, str]:
    """By engine: ours, then that of `output`'s dialect unless it would refuse the file."""
    header = read_header(output)
    if not is_draft(header):
        return {OURS: own_command(output)}
    file = read_draft(header)
    target = target and prefer_checkpoint(target, draft=False)
    base = read_target(resolve_gguf(target)) if target and names_gguf(target) else None
    commands = {OURS: own_command(target or ANY_TARGET, output)}
    if verdict(file.dialect, file.spec, file.dialect, base).status != "refused":
        commands[file.dialect] = engine_command(file, base.path if base else ANY_TARGET, output)
    return commands


def own_command(target: StrPath, draft: StrPath | None = None, flags: Sequence[str] = ()) -> str:
    """`dflash-gguf run`."""
    guessing = ["--draft", shell_word(draft)] if draft else []
    rest = shlex.join([*flags, _PROMPT])
    return " ".join(["dflash-gguf run --target", shell_word(target), *guessing, rest])


def engine_command(file: DraftFile, target: StrPath, draft: StrPath) -> str:
    """The server of the engine that `file`'s dialect is named after."""
    spec, target, draft = file.spec, shell_word(target), shell_word(draft)
    guesses = spec.block_size - (not (spec.markov and spec.sample_from_anchor))
    server = ["llama-server", "-m", target, "-md", draft, "--spec-type"]
    commands = {
        "llama.cpp": [*server, f"draft-{spec.variant}", "--spec-draft-n-max", str(guesses)],
        "ik": [*server, f"{spec.variant}:n_max={guesses}"],
        "buun": [*server, "dflash"],
        "lucebox": ["dflash_server", target, "--draft", draft],
    }
    return " ".join(commands[file.dialect])
