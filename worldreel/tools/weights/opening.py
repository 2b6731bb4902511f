"""What `worldreel weights` takes: any one checkpoint, or a whole model, whose parts become the top branches."""

import os
import re
from dataclasses import replace

from worldreel.engine.checkpoints import layouts
from worldreel.engine.checkpoints.files import Checkpoint, open_checkpoint
from worldreel.engine.checkpoints.files.checkpoint import merge
from worldreel.engine.checkpoints.locate import WEIGHTS_SUFFIXES, Place, locate

ONE_FILE = re.compile(r"https?://.*|hf://[^/]+/[^/]+/.*\.\w+")


def open_weights(name: str) -> Checkpoint:
    local = name != "demo" and os.path.lexists(name)
    if ONE_FILE.fullmatch(name) or (not os.path.isdir(name) and (local or name.endswith(WEIGHTS_SUFFIXES))):
        return open_checkpoint(name)
    place = locate(name, open_model)
    if local and (place.inside or not layouts.is_whole_model(place.repository)):
        return open_checkpoint(name)
    return open_model(place)


def open_model(place: Place) -> Checkpoint:
    """A DiT alone keeps its names, as it does when its folder is named."""
    dit, shared = layouts.find_dit(place), layouts.shared_parts(place.repository)
    parts = zip(("transformer", "vae", "text_encoder"), (dit, *shared), strict=True)
    if place.inside or not any(part.files for part in shared):
        return dit.open()
    return merge(place.repository.name, [under(label, part.open()) for label, part in parts if part.files])


def under(label: str, part: Checkpoint) -> Checkpoint:
    tensors = {f"{label}.{name}": replace(tensor, name=f"{label}.{name}") for name, tensor in part.tensors.items()}
    return replace(part, tensors=tensors, unreadable={f"{label}.{name}": why for name, why in part.unreadable.items()})
