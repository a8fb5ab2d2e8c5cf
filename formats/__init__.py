"""Checkpoint schemas and GGUF dialects, read into and written from `DraftSpec`."""
