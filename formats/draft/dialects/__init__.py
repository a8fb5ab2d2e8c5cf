"""The GGUF dialects of a draft, by name."""

from ...gguf.header import Header
from .base import Dialect
from .buun import Buun
from .ik import Ik
from .llama_cpp import LlamaCpp
from .llama_cpp_early import LlamaCppEarly
from .lucebox import Lucebox
from .provenance import Provenance

__all__ = ["DIALECTS", "Dialect", "Provenance", "detect_dialect"]

# In the order of detection: a dialect stands before those that would also claim its files.
DIALECTS: dict[str, Dialect] = {
    dialect.name: dialect for dialect in (LlamaCpp(), LlamaCppEarly(), Buun(), Ik(), Lucebox())
}


def detect_dialect(header: Header) -> Dialect | None:
    """The dialect of `header`, if it is a draft in one that we know."""
    return next((dialect for dialect in DIALECTS.values() if dialect.matches(header)), None)
