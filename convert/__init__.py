"""A checkpoint or a GGUF in, a GGUF out."""

from .model import convert_model

__all__ = ["convert_model"]
