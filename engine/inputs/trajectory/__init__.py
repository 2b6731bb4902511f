"""A recorded camera path: read from the files that tools write, checked, and turned into the model's motions."""

from worldreel.engine.inputs.trajectory.arrays import as_npz
from worldreel.engine.inputs.trajectory.checks import MAX_CAMERA_BYTES, MAX_POSES, Trajectory, make_trajectory
from worldreel.engine.inputs.trajectory.documents import from_document
from worldreel.engine.inputs.trajectory.files import load_trajectory, read_trajectory, renamed

__all__ = [
    "MAX_CAMERA_BYTES",
    "MAX_POSES",
    "Trajectory",
    "as_npz",
    "from_document",
    "load_trajectory",
    "make_trajectory",
    "read_trajectory",
    "renamed",
]
