"""The one error that unusable input raises, and safe display of untrusted text."""

import os
import shlex
import unicodedata
import warnings

StrPath = str | os.PathLike[str]

_BIDI_CONTROLS = frozenset("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


def printable(text: str, keep: str = "") -> str:
    """Escape the characters, other than those in `keep`, that a terminal would act on."""
    if text.isprintable():
        return text
    return "".join(
        char.encode("unicode_escape").decode("ascii")
        if char not in keep
        and (char in _BIDI_CONTROLS or unicodedata.category(char) in ("Cc", "Cs"))
        else char
        for char in text
    )


def shell_word(path: StrPath) -> str:
    """`path` for a printed command, where one that starts with a dash must not read as a flag."""
    name = os.fspath(path)
    return shlex.quote(f"./{name}" if name.startswith("-") else name)


class DFlashError(Exception):
    """Unusable input: names the file or option, the cause and the fix."""

    def __init__(self, subject: StrPath, cause: str, fix: str) -> None:
        super().__init__(os.fspath(subject), cause, fix)
        self.subject = os.fspath(subject)
        self.cause = cause
        self.fix = fix

    def __str__(self) -> str:
        return printable(f"{self.subject}: {self.cause.rstrip('.')}. {self.fix}")


class RoleError(DFlashError):
    """A target where a draft belongs, or the reverse."""


class NativeError(RuntimeError):
    """libllama or ggml refused, as opposed to a mistake of ours. Its caller knows which file."""


class CheckpointError(DFlashError):
    """A checkpoint, or what may be one, where only a GGUF will do."""

    @classmethod
    def of(
        cls, name: StrPath, cause: str, source: str | None = None, *, draft: bool = False
    ) -> "CheckpointError":
        """With the command that converts it. `source` is for a `name` that has a tag."""
        command = f"dflash-gguf convert {shell_word(source or name)}{' --target TARGET' * draft}"
        return cls(name, cause, f"Use the GGUF that `{command}` makes of the checkpoint.")


class DFlashWarning(UserWarning):
    """The work goes on, but its result may not be what the user expects."""


def warn(message: str) -> None:
    """Raise a `DFlashWarning` that is safe to print."""
    warnings.warn(printable(message), DFlashWarning, stacklevel=2)
