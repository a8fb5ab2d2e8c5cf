"""Rules, their findings, and the engines that they bear on."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from ..formats.errors import shell_word

Severity = Literal["error", "warning", "info"]
Status = Literal["ok", "degraded", "refused"]
EngineName = Literal["llama.cpp", "ik", "buun", "lucebox", "dflash-gguf"]
Reason = tuple[Status, str]

LLAMA_CPP, IK, BUUN, LUCEBOX, OURS = "llama.cpp", "ik", "buun", "lucebox", "dflash-gguf"
ALL = frozenset({LLAMA_CPP, IK, BUUN, LUCEBOX, OURS})

RECONVERT = "Convert it again from its checkpoint: `dflash-gguf convert {source} --target {target}`"


@dataclass(frozen=True)
class Finding:
    """One thing that a rule saw, with the values, and what to do about it."""

    code: str
    severity: Severity
    message: str
    fix: str
    # The engines that cannot run the draft because of it, and those that run it worse.
    stops: frozenset[str] = frozenset()
    harms: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Rule:
    """An entry of the catalogue. `fix` may hold `{draft}`, `{target}` and `{source}`."""

    code: str
    name: str
    severity: Severity
    # What it checks and why that matters; the docs and `--explain` print this.
    explanation: str
    fix: str
    stops: frozenset[str] = frozenset()
    harms: frozenset[str] = frozenset()

    def finding(self, message: str, *, stops: Iterable[str] | None = None) -> Finding:
        """A finding of this rule. An error harms every engine that it does not stop."""
        stopped = self.stops if stops is None else frozenset(stops)
        harmed = ALL if self.severity == "error" else self.harms
        return Finding(self.code, self.severity, message, self.fix, stopped, harmed - stopped)


def fill_fix(fix: str, names: Mapping[str, str]) -> str:
    """Put file names, quoted for a shell, into a fix. Capitals stand in for those not given."""

    def quoted(match: re.Match[str]) -> str:
        name = names.get(match[1], "CHECKPOINT" if match[1] == "source" else match[1].upper())
        return shell_word(name)

    return re.sub(r"\{(draft|target|source)\}", quoted, fix)
