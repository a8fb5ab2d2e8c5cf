"""Sharing the rows of a pass among prompts and guesses, by measured cost."""
