"""From file names to loaded models."""
