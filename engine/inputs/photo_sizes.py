"""The sizes that requests get when they name none, which a GPU is warmed up for."""

import numpy as np

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.inputs.request import default_size
from worldreel.engine.shapes import Size

ASPECTS = ((4, 3), (16, 9), (3, 2), (3, 4), (9, 16), (2, 3), (1, 1))  # as cameras make them, the commonest first


def sizes_to_warm(spec: ModelSpec, largest: Size) -> list[Size]:
    """The largest, and then those of photographs."""
    photos = [None, *(np.empty((height, width)) for width, height in ASPECTS if spec.dit.takes_image)]
    return list(dict.fromkeys([largest, *(default_size(spec, largest, photo) for photo in photos)]))
