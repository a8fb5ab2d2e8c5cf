"""Faults of a target's header on which libllama aborts the process instead of failing."""

from .errors import DFlashError
from .header import DOWNLOAD_AGAIN
from .target_file import TargetFile
from .tokenizer_keys import TOKENS


def require_loadable(target: TargetFile) -> None:
    """Refuse a target that would take the process down."""
    tokens = target.vocabulary.tokens.byte_strings()
    if len(set(tokens)) < len(tokens):
        raise DFlashError(target.path, f"{TOKENS} holds a token twice", DOWNLOAD_AGAIN)
