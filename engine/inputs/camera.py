"""Camera input of every kind becomes one motion per latent frame.

A motion is inverse(previous pose) @ pose, with 4x4 camera-to-world poses in OpenCV axes (x right, y down, z forward).
"""

import math
from typing import NamedTuple

import numpy as np

from worldreel.engine.inputs.keys import KEYS, amounts
from worldreel.engine.shapes import Size

STEP = 0.05  # how far a key moves in one latent frame; the model sees translations in this unit
YAW_DEGREES, PITCH_DEGREES, MAX_PITCH_DEGREES = 6, 4, 85
STEERING_KEYS = ("da", "ws", "lj", "ik")  # for more and for less of: right, forward, yaw, pitch
MAX_COORDINATE = 1e12  # in a file; products of a few such numbers are still finite


class Intrinsics(NamedTuple):
    fx: float
    fy: float
    cx: float
    cy: float


def default_intrinsics(size: Size) -> Intrinsics:
    return Intrinsics(500.0, 500.0, size.width / 2, size.height / 2)


def scaled_intrinsics(recorded: np.ndarray, size: Size) -> Intrinsics:
    """Recorded intrinsics always refer to 832x480."""
    return Intrinsics(*(recorded * np.tile([size.width / 832, size.height / 480], 2)).tolist())


def rigid(rotation: np.ndarray, translation: np.ndarray) -> np.ndarray:
    """This and the next four functions take one pose, or a stack of them."""
    pose = np.zeros((*rotation.shape[:-2], 4, 4))
    pose[..., :3, :3], pose[..., :3, 3], pose[..., 3, 3] = rotation, translation, 1
    return pose


def relative(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    back = before[..., :3, :3].swapaxes(-1, -2)
    return rigid(back @ after[..., :3, :3], (back @ (after[..., :3, 3:] - before[..., :3, 3:]))[..., 0])


def from_quaternion(quaternion: np.ndarray) -> np.ndarray:
    """The rotation of (x, y, z, w), which need not have unit length."""
    unit = quaternion / np.linalg.norm(quaternion, axis=-1, keepdims=True)
    cross = unit[..., [[0, 2, 1], [2, 0, 0], [1, 0, 0]]] * [[0, -1, 1], [1, 0, -1], [-1, 1, 0]]
    return np.eye(3) + 2 * unit[..., 3, None, None] * cross + 2 * cross @ cross


def to_quaternion(m: np.ndarray) -> np.ndarray:
    """(x, y, z, w) with w >= 0. The eigenvector form stays accurate near a half turn."""
    k, trace = np.empty((*m.shape[:-2], 4, 4)), np.einsum("...ii", m)
    k[..., :3, :3] = m + m.swapaxes(-1, -2) - trace[..., None, None] * np.eye(3)
    k[..., 3, :3] = k[..., :3, 3] = m[..., [2, 0, 1], [1, 2, 0]] - m[..., [1, 2, 0], [2, 0, 1]]
    k[..., 3, 3] = trace
    quaternion = np.linalg.eigh(k)[1][..., -1]
    return np.where(quaternion[..., 3:] >= 0, quaternion, -quaternion)


def blend(start: np.ndarray, end: np.ndarray, share: float | np.ndarray) -> np.ndarray:
    """A pose between two others: a straight line, and the shortest arc."""
    share = np.asarray(share)[..., None]
    whole = to_quaternion(relative(start, end)[..., :3, :3])
    sine = np.linalg.norm(whole[..., :3], axis=-1, keepdims=True)
    angle = share * np.arctan2(sine, whole[..., 3:])
    turn = from_quaternion(np.append(whole[..., :3] / np.maximum(sine, 1e-12) * np.sin(angle), np.cos(angle), axis=-1))
    return rigid(start[..., :3, :3] @ turn, start[..., :3, 3] + share * (end[..., :3, 3] - start[..., :3, 3]))


def poses_at(poses: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The poses at fractional indices. Past the end, the last one."""
    whole, share = np.divmod(np.minimum(places, len(poses) - 1), 1)
    index, between = whole.astype(int), share > 0
    found = poses[index]
    found[between] = blend(found[between], poses[index[between] + 1], share[between])
    return found


def rotation_error(poses: np.ndarray) -> np.ndarray:
    """How far from orthonormal the rotation of each pose is."""
    rotations = poses[..., :3, :3]
    return np.abs(rotations @ rotations.swapaxes(-1, -2) - np.eye(3)).max(axis=(-1, -2))


def is_rigid(poses: np.ndarray, tolerance: float) -> bool:
    """Whether each is a rotation and a translation, with 0 0 0 1 as its last row."""
    rotates = (rotation_error(poses) <= tolerance).all() and (np.linalg.det(poses[..., :3, :3]) > 0).all()
    return bool(rotates) and np.allclose(poses[..., 3, :], [0, 0, 0, 1])


def nearest_rigid(poses: np.ndarray) -> np.ndarray:
    """With true rotations in place of rounded ones, so that their transposes are their inverses."""
    left, _, right = np.linalg.svd(poses[..., :3, :3])
    return rigid(left @ right, poses[..., :3, 3])


def _turn(axis: int, degrees: float) -> np.ndarray:
    half = math.radians(degrees) / 2
    return from_quaternion(np.append(np.eye(3)[axis] * math.sin(half), math.cos(half)))


class Rig:
    """A camera that keys and live poses move. Each move returns its motion, as the model takes it."""

    first_frame = 1  # the first latent frame that takes input; frame 0 is the image, where a camera starts

    def __init__(self, speed: float = 1.0) -> None:
        """`speed` multiplies how far keys travel, and not how far they turn."""
        self.speed = speed
        self.pose = np.eye(4)
        self.pitch = 0.0

    def stand(self) -> np.ndarray:
        return np.eye(4)

    def press(self, keys: str) -> np.ndarray:
        """`keys` is an entry of a key script."""
        return self.steer(*_axes(keys))

    def steer(self, right: float, forward: float, yaw: float, pitch: float) -> np.ndarray:
        """By amounts of the keys d, w, l and i."""
        tilt = PITCH_DEGREES * pitch
        if abs(self.pitch + tilt) > max(MAX_PITCH_DEGREES, abs(self.pitch)):  # a live pose may start beyond it
            tilt = 0
        rotation = _turn(1, YAW_DEGREES * yaw) @ self.pose[:3, :3] @ _turn(0, tilt)
        level = rotation * [[1], [0], [1]]
        sideways, _, ahead = (level / (np.linalg.norm(level, axis=0) + 1e-6)).T
        position = self.pose[:3, 3] + STEP * self.speed * (forward * ahead + right * sideways)
        return self.move_to(rigid(rotation, position))

    def move_to(self, pose: np.ndarray) -> np.ndarray:
        motion = relative(self.pose, pose)
        motion[:3, 3] /= STEP
        self.pose, self.pitch = pose, math.degrees(math.asin(np.clip(-pose[1, 2], -1, 1)))
        # Rounding makes equal moves equal to the bit, which lets the ranks reuse their camera results.
        return motion.round(10) + 0.0


class KeyRig(Rig):
    """For a model that takes a flag for each key. It has no camera, so the pose is only where such keys move one."""

    first_frame = 0

    def stand(self) -> np.ndarray:
        return self.press("")

    def press(self, keys: str) -> np.ndarray:
        """The flags are the keys as they were written, opposite ones included."""
        super().steer(*_axes(keys))
        return np.array([key in keys for key in KEYS], np.float64)

    def steer(self, right: float, forward: float, yaw: float, pitch: float) -> np.ndarray:
        held = whole_keys(np.array([right, forward, yaw, pitch]))
        return self.press(
            "".join(keys[int(amount < 0)] for keys, amount in zip(STEERING_KEYS, held, strict=True) if amount)
        )


def whole_keys(axes: np.ndarray) -> np.ndarray:
    """The one rule by which sticks and the mouse become keys: half of a key's amount, or more, holds that key."""
    return np.sign(axes) * (np.abs(axes) >= 0.5)


def _axes(keys: str) -> list[float]:
    held = amounts(keys)
    return [held.get(pair[0], 0) - held.get(pair[1], 0) for pair in STEERING_KEYS]
