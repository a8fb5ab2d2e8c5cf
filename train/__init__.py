"""A target in, a DFlash draft's checkpoint out."""
