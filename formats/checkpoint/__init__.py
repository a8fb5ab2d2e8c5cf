"""A transformers checkpoint: its config, its weights and its tokenizer."""
