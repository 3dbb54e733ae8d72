"""Time and memory against torch's checkpoint. Run ``python -m benchmarks``."""
