"""The tensors that a region saves for the backward, and the policies that decide their fate."""
