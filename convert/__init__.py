"""A checkpoint or a GGUF in, a GGUF out."""
