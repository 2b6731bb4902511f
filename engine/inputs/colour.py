"""Wide-gamut and HDR colours on an ordinary display, for files that name theirs by the code points of ITU-T H.273.

FFmpeg can do this too, but takes seconds for every file to make its table.
"""

import functools

import numpy as np
from PIL import ImageFilter

BT2020, DISPLAY_P3 = 9, 12
PQ, HLG = 16, 18
TO_SRGB = {  # between linear values
    BT2020: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    DISPLAY_P3: [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]],
}
PAPER_WHITE = 203  # cd/m2
KNEE = 0.5  # of paper white; brighter HDR colours are squeezed into the range that is left
POINTS = 52  # along each axis of the table: every fifth level


@functools.cache
def srgb_table(primaries: int, transfer: int) -> ImageFilter.Color3DLUT | None:
    """None for colours that are shown as they are stored."""
    if primaries not in TO_SRGB and transfer not in (PQ, HLG):
        return None
    stored = np.indices((POINTS,) * 3).reshape(3, -1).T[:, ::-1] / (POINTS - 1)
    light = (_linear(stored, transfer) @ np.transpose(TO_SRGB.get(primaries, np.eye(3)))).clip(min=0)
    if transfer in (PQ, HLG):
        over = (light.max(1, keepdims=True) - KNEE).clip(min=0)
        light *= (KNEE + (1 - KNEE) * over / (over + 1 - KNEE)) / (KNEE + over)
    shown = np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return ImageFilter.Color3DLUT(POINTS, shown.clip(0, 1).astype(np.float32))


def _linear(stored: np.ndarray, transfer: int) -> np.ndarray:
    """Light, with 1 for a sheet of paper. The HDR curves are those of ITU-R BT.2100."""
    if transfer == PQ:
        root = stored ** (32 / 2523)
        return 10_000 / PAPER_WHITE * ((128 * root - 107).clip(min=0) / (2413 - 2392 * root)) ** (8192 / 1305)
    if transfer == HLG:
        scene = np.where(stored < 0.5, stored**2 / 3, (np.exp((stored - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        return 1000 / PAPER_WHITE * scene * (scene @ [[0.2627], [0.6780], [0.0593]]) ** 0.2
    return np.where(stored < 0.04045, stored / 12.92, ((stored + 0.055) / 1.055) ** 2.4)
