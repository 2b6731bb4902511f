"""Continuous motion from a mouse, a gamepad or a stick: keys with amounts, and turns that add up."""

from collections.abc import Sequence

import numpy as np

from worldreel.engine.inputs.camera import PITCH_DEGREES, YAW_DEGREES, KeyRig, Rig, whole_keys
from worldreel.engine.inputs.controls import Move

MAX_LOOK_DEGREES = 24  # in one latent frame; the rest of a fast flick follows
KEY_DEGREES = np.array([YAW_DEGREES, PITCH_DEGREES])


class Drive:
    """One viewer's sticks and mouse. Many events arrive for each chunk, and their amounts are gathered here.

    The manager's thread makes the moves, so hold the mailbox's lock to call `steer`.
    """

    def __init__(self, chunk_frames: int) -> None:
        self._chunk_frames = chunk_frames
        self._held, self._tapped, self._look = np.zeros(4), np.zeros(4), np.zeros(2)
        self.move = Move(self._step)

    def steer(self, amounts: Sequence[float], look: Sequence[float]) -> None:
        """`amounts` are right, forward, yaw and pitch, in keys. `look` is right and up, in degrees."""
        pressed = (self._held == 0) | (self._tapped != 0)  # the axes that were pressed since the latest frame
        self._held = np.array(amounts, float)
        self._tapped = np.where(pressed & (np.abs(self._held) > np.abs(self._tapped)), self._held, self._tapped)
        self._look += look

    def _step(self, rig: Rig, frame: int) -> np.ndarray:
        amounts, self._tapped = np.where(self._held, self._held, self._tapped), np.zeros(4)
        look = self._look_in_keys() if isinstance(rig, KeyRig) else self._share_of_look(frame)
        amounts[2:] += look / KEY_DEGREES
        return rig.steer(*amounts)

    def _share_of_look(self, frame: int) -> np.ndarray:
        """A camera spreads the mouse's turn over the rest of the chunk."""
        look = np.clip(self._look / max(1, self._chunk_frames - frame), -MAX_LOOK_DEGREES, MAX_LOOK_DEGREES)
        self._look -= look
        return look

    def _look_in_keys(self) -> np.ndarray:
        """Small turns add up until they hold a key. A key cannot turn faster, so a flick lasts a chunk at most."""
        keys = np.clip(self._look / KEY_DEGREES, -self._chunk_frames, self._chunk_frames)
        held = whole_keys(keys)
        self._look = np.where(np.abs(keys) > np.abs(held), keys - held, 0) * KEY_DEGREES
        return held * KEY_DEGREES
