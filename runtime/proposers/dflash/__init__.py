"""A DFlash draft: its weights, its graphs, and a ring for each slot."""
