"""Continuous motion from a mouse, a gamepad or a stick: keys with amounts, and turns that add up."""

from collections.abc import Sequence

import numpy as np

from worldreel.engine.inputs.camera import PITCH_DEGREES, YAW_DEGREES, Rig
from worldreel.engine.inputs.controls import Move

MAX_LOOK_DEGREES = 24  # in one latent frame; the rest of a fast flick follows


class Drive:
    """One viewer's. Many events arrive for each chunk, and each one's move reads what all of them have left here."""

    def __init__(self, chunk_frames: int) -> None:
        self._chunk_frames = chunk_frames
        self._held, self._tapped, self._look = np.zeros(4), np.zeros(4), np.zeros(2)
        self.move = Move(self._step)

    def steer(self, amounts: Sequence[float], look: Sequence[float]) -> None:
        """`amounts` are right, forward, yaw and pitch, in keys. `look` is right and up, in degrees."""
        pressed = (self._held == 0) | (self._tapped != 0)  # since the latest frame
        self._held = np.array(amounts, float)
        self._tapped = np.where(pressed & (np.abs(self._held) > np.abs(self._tapped)), self._held, self._tapped)
        self._look += look

    def _step(self, rig: Rig, frame: int) -> np.ndarray:
        amounts, self._tapped = np.where(self._held, self._held, self._tapped), np.zeros(4)
        look = np.clip(self._look / max(1, self._chunk_frames - frame), -MAX_LOOK_DEGREES, MAX_LOOK_DEGREES)
        self._look -= look
        amounts[2:] += look / (YAW_DEGREES, PITCH_DEGREES)
        return rig.steer(*amounts)
