"""Convert, validate and run DFlash drafts as GGUF."""
