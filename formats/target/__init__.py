"""An ordinary model's GGUF, and what its header tells of running it."""
