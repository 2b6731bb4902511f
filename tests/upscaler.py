"""Upscaler files of seeded weights, and what spandrel makes of them."""

import importlib
import importlib.util
import sys

import numpy as np
from safetensors.numpy import save_file

from worldreel.engine.checkpoints.upscaler import UpscalerFile


def seeded_weights(scale=4, seed=0):
    """Its detail is strong enough to show a mistake, and to reach both ends of the range of colours."""
    random, weights = np.random.RandomState(seed), {}
    convs = UpscalerFile(None, "", width=8, depth=2, scale=scale).convs
    for index, (inputs, outputs) in enumerate(convs):
        weights[f"body.{2 * index}.weight"] = random.randn(outputs, inputs, 3, 3) / (9 * inputs) ** 0.5
        weights[f"body.{2 * index}.bias"] = random.randn(outputs) / 10
        if index < len(convs) - 1:
            weights[f"body.{2 * index + 1}.weight"] = random.rand(outputs)
    return {name: weight.astype(np.float32) for name, weight in weights.items()}


def write_upscaler(folder, scale=4):
    save_file(seeded_weights(scale), folder / "upscaler.safetensors")
    return folder / "upscaler.safetensors"


def import_from_spandrel(module):
    """spandrel's `__init__` imports all of its architectures, and some need torchvision, so that file is not run."""
    if "spandrel" not in sys.modules:
        package = importlib.util.find_spec("spandrel")
        assert package, "pip install --no-deps spandrel"
        sys.modules["spandrel"] = importlib.util.module_from_spec(package)
    return importlib.import_module(f"spandrel.{module}")


def spandrel_frames(file, frames, factor):
    """spandrel picks the weights from the file, measures the network, and runs it. Both arrays are uint8."""
    import torch
    from safetensors.torch import load_file

    stored = load_file(file) if file.suffix == ".safetensors" else torch.load(file, weights_only=True)
    weights = import_from_spandrel("__helpers.canonicalize").canonicalize_state_dict(stored)
    model = import_from_spandrel("architectures.Compact").CompactArch().load(weights)
    large = model(torch.tensor(np.array(frames)).movedim(-1, 1) / 255)
    large = torch.nn.functional.interpolate(large, scale_factor=factor / model.scale, mode="area")
    return large.mul(255).round().byte().movedim(1, -1).numpy()
