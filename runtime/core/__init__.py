"""Continuous batching: sequences, the slots that they run in, and one `step`."""
