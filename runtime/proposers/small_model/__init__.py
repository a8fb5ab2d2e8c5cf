"""An ordinary small model as the draft, with the target's vocabulary or any other."""
