"""MTP and EAGLE-3 heads, which guess one token at a time from the target's hidden states."""
