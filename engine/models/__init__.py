"""Weights and maths, with no per-stream state."""
