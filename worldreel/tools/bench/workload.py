"""What every benchmark asks for. The model's speed depends on none of it but the keys."""

import numpy as np

from worldreel.engine.shapes import Size

PROMPT = "A walk through the hills at noon."
HELD = "w"
# A prime number of different moves: no two frames of a chunk are alike, and no chunk repeats the one before.
MOVES = [step + turn for step in ("w", "a", "s", "d", "wa", "sd", "wd", "sa") for turn in ("", "j", "l")][:23]


def keys(index: int, held: bool) -> str:
    return HELD if held else MOVES[index % len(MOVES)]


def picture(size: Size) -> np.ndarray:
    """Colour ramps, uint8 (H, W, 3)."""
    y, x = np.meshgrid(np.linspace(0, 255, size.height), np.linspace(0, 255, size.width), indexing="ij")
    return np.stack([x, y, 255 - y], axis=-1).astype(np.uint8)
