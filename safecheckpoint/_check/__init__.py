"""Whether the forward and the recompute agree."""
