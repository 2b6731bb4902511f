"""Checkpoint files, local or remote, read without running any code in them. Listing never imports torch."""

from worldreel.engine.checkpoints.files.checkpoint import open_checkpoint
from worldreel.engine.checkpoints.files.tensors import Checkpoint, StoredTensor

__all__ = ["Checkpoint", "StoredTensor", "open_checkpoint"]
