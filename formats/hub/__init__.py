"""Models on Hugging Face: their names, their files and their headers."""
