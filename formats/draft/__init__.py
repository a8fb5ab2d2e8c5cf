"""A DFlash draft: its `DraftSpec`, and its GGUF in each engine's dialect."""
