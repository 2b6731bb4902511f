"""The golden ABot-World model and its cases. tests/golden/README.md says what they are."""

import json
import shutil

import numpy as np
from safetensors.torch import load_file, save_file

from tests.harness import GOLDEN
from worldreel.engine.inputs.image import read_image

FOLDER = GOLDEN / "abot"
IMAGE = read_image((FOLDER / "image.png").read_bytes())
VIEW_FILES = [FOLDER / f"reference_images/{view}.png" for view in ("head", "left", "right", "front", "back")]
VIEWS = [read_image(file.read_bytes()) for file in VIEW_FILES]
ADAPTER = "act_control_adapter.conv.weight"


def write_model(folder, reference_size=None):
    """In the published layout. The adapter's first layer is stored as its sum for each key, and is spread out here."""
    shutil.copytree(FOLDER / "checkpoint", folder)
    tensors = load_file(FOLDER / "transformer.safetensors")
    tensors[ADAPTER] = (tensors[ADAPTER] / 4096).repeat_interleave(4096, dim=1).view(-1, 8192, 2, 2)
    save_file(tensors, folder / "diffusion_pytorch_model.safetensors")
    if reference_size:
        (folder / "worldreel.json").write_text(json.dumps({"reference_size": reference_size}))
    return folder


class Case:
    def __init__(self, name):
        self.settings = given = json.loads((FOLDER / name / "case.json").read_text())
        self.tensors = dict(np.load(FOLDER / name / "tensors.npz"))
        self.reference_size = given.get("reference_size", 96)
        self.options = {"prompt": given["prompts"][0], "image": IMAGE, "size": "160x96", "seed": given["seed"]}
        self.options["actions"] = given["keys"]
        self.options["references"] = {"keys": "none", "blank": None, "references": VIEWS}[name]
        if len(given["prompts"]) > 1:  # it changes where that chunk starts
            self.options["prompts"] = {(12 * given["prompt_of_chunk"].index(1) - 3) / 16: given["prompts"][1]}
