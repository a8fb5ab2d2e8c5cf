"""`bench` and the live probe."""
