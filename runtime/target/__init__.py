"""A model in libllama, and the ways to roll its cache back."""
