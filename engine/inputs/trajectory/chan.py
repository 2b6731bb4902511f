"""The .chan files of Nuke and Blender: frame, position, three angles in degrees, and perhaps a field of view."""

import re

import numpy as np

from worldreel.engine.inputs.camera import from_quaternion, rigid
from worldreel.engine.inputs.trajectory.checks import OPENGL_AXES, Trajectory, by_frame_number, make_trajectory, numbers


def is_chan(table: np.ndarray) -> bool:
    """Its eighth column is an angle in degrees, and so larger than any part of TUM's quaternions."""
    numbered = (np.diff(table[:, 0]) == 1).all() and table[0, 0] % 1 == 0
    return bool(numbered and (table.shape[1] == 7 or (table.shape[1] == 8 and (table[:, 7] > 2).all())))


def read_chan(table: np.ndarray, headings: list[str]) -> Trajectory:
    """The file does not store the order of its rotations. Nuke's default is ZXY, and Blender's is XYZ."""
    table = numbers(table, "poses").reshape(table.shape)
    stated = re.search(r"\b(XYZ|XZY|YXZ|YZX|ZXY|ZYX)\b", " ".join(headings).upper())
    order = stated[1] if stated else "ZXY"
    rotations = _rotations(table[:, 4:7], order)
    doubts = []
    if not stated and not np.allclose(rotations, _rotations(table[:, 4:7], "XYZ"), atol=1e-3):
        doubts.append("the rotations were read in Nuke's order, ZXY; for Blender's, start the file with '# XYZ'")
    poses = rigid(rotations * OPENGL_AXES, table[:, 1:4])
    source = f"Nuke's .chan, with rotations in the order {order}"
    return by_frame_number(make_trajectory(poses, times=table[:, 0], source=source, doubts=doubts))


def _rotations(degrees: np.ndarray, order: str) -> np.ndarray:
    """About the world's axes, one after the other."""
    rotations = np.eye(3)
    for axis in map("XYZ".index, order):
        half = np.radians(degrees[:, axis, None]) / 2
        rotations = from_quaternion(np.hstack([np.eye(3)[axis] * np.sin(half), np.cos(half)])) @ rotations
    return rotations
