"""Texts' caches on disk, so that a prompt outlasts its slot and its process."""
