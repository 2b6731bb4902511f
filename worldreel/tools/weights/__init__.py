"""Describing checkpoints and extracting tensors from them."""
