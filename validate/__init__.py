"""Rules: a draft (and its target) in, findings out."""
