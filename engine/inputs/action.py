"""What the camera does in exactly one chunk, for programs that step through a world."""

import reprlib
from dataclasses import replace

import numpy as np

from worldreel.engine.errors import InputError
from worldreel.engine.inputs import controls
from worldreel.engine.inputs.camera import is_rigid
from worldreel.engine.inputs.keys import MAX_AMOUNT, parse_entry

AXES = ("ws", "da", "lj", "ik")  # the keys for more and for less of: forward, right, yaw, pitch
MAX_KEY_STEPS = 10_000
ROUNDING = 1.1e-4  # how far from orthonormal a motion's rotation may be


def read_action(action: object, frames: int, field: str = "action") -> list[str] | np.ndarray:
    """Keys for each of `frames` latent frames, or their motions as [frames, 4, 4]. One for all is repeated."""
    if isinstance(action, str):
        return [parse_entry(action, field)] * frames
    if isinstance(action, list | tuple) and all(map(_is_keys, action)):
        if len(action) != frames:
            raise InputError(f"has {len(action)} entries, and a chunk has {frames} latent frames", field)
        return [parse_entry(entry, field) for entry in action]
    try:
        numbers = np.asarray(action, dtype=np.float64)
    except (ValueError, TypeError, OverflowError):
        raise InputError(f"expected keys or numbers, not {reprlib.repr(action)}", field) from None
    if not np.isfinite(numbers).all():
        raise InputError("has a number that is not finite", field)
    if numbers.shape == (frames, 4, 4):
        return _motions(numbers, field)
    if numbers.shape not in ((4,), (frames, 4)):
        expected = f"amounts as (4,) or ({frames}, 4), or motions as ({frames}, 4, 4)"
        raise InputError(f"has shape {numbers.shape}; expected {expected}", field)
    if np.abs(numbers).max() > MAX_AMOUNT:
        raise InputError(f"amounts must be between -{MAX_AMOUNT} and {MAX_AMOUNT}", field)
    return [_keys(row, field) for row in np.broadcast_to(numbers, (frames, 4))]


def action_move(action: list[str] | np.ndarray, chunk: int) -> controls.Move:
    """The first entry of chunk 0 is the image's."""
    move = controls.recorded(action) if isinstance(action, np.ndarray) else controls.key_script(action)
    return replace(move, from_image=chunk == 0)


def _is_keys(entry: object) -> bool:
    return isinstance(entry, str) or (isinstance(entry, list | tuple) and all(isinstance(key, str) for key in entry))


def _keys(amounts: np.ndarray, field: str) -> str:
    held = [(keys[amount < 0], abs(amount)) for keys, amount in zip(AXES, amounts.round(6).tolist(), strict=True)]
    return parse_entry("+".join(f"{key}:{amount:.6f}" for key, amount in held if amount), field)


def _motions(motions: np.ndarray, field: str) -> np.ndarray:
    if np.abs(motions).max() > MAX_KEY_STEPS:
        raise InputError(f"a motion may be at most {MAX_KEY_STEPS} key steps long", field)
    if not is_rigid(motions, ROUNDING):
        raise InputError("each motion must be a rotation and a translation, with 0 0 0 1 as its last row", field)
    return motions
