"""The golden model on one rank inside the test's own process, where its tensors can be looked at."""

import json
from dataclasses import replace

import numpy as np
import torch

from tests.harness import GOLDEN, IMAGE, MODEL
from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.config import EngineConfig
from worldreel.engine.device.group import Group
from worldreel.engine.inputs.controls import Controls, Event
from worldreel.engine.inputs.image import read_image
from worldreel.engine.inputs.prompt import read_prompt
from worldreel.engine.inputs.request import make_request
from worldreel.engine.inputs.trajectory import load_trajectory
from worldreel.engine.kernels import Kernels
from worldreel.engine.link.messages import Open
from worldreel.engine.models.dit import from_patches
from worldreel.engine.ranks.direct import run_chunk
from worldreel.engine.ranks.startup import load_runtime

CONFIG = EngineConfig(model=str(MODEL))


def error(ours, golden):
    ours, golden = (torch.as_tensor(x).cpu().double() for x in (ours, golden))
    assert ours.shape == golden.shape
    return float((ours - golden).norm() / golden.norm())


def levels(ours, golden):
    assert ours.shape == golden.shape
    return int(np.abs(ours.astype(int) - golden).max())


def library_formulas():
    """For the operators that torch's counter does not know, from the shapes that they are really called with."""

    def linear(x, *_, out_shape):
        return 2 * x[-1] * out_shape.numel()

    def convolution(x, weight, *_, out_shape):
        return 2 * weight[1:].numel() * out_shape.numel()

    formulas = {torch.ops.aten.mkldnn_convolution: convolution}
    if torch.backends.mkl.is_available():
        formulas |= {torch.ops.mkl._mkl_linear: linear, torch.ops.mkldnn._linear_pointwise: linear}
        formulas |= {torch.ops.mkldnn._convolution_pointwise: convolution}
    return formulas


def latents_only(runtime):
    """Decoding takes most of the golden model's time."""
    runtime.decode = lambda upscale: ()
    return runtime


class Case:
    def __init__(self, name):
        self.name = name
        self.settings = json.loads((GOLDEN / name / "case.json").read_text())
        self.tensors = dict(np.load(GOLDEN / name / "tensors.npz"))

    def runtime(self, kernels=None, device="cpu", model=MODEL):
        given, spec = self.settings, find_model(EngineConfig(model=str(model)))
        fields = {name: given[name] for name in ("chunk_frames", "sink", "window")}
        fields |= {name: tuple(given[name]) for name in ("timesteps", "sigmas")}
        spec = replace(spec, preset=replace(spec.preset, renoise=tuple(given["renoise_sigmas"]), **fields))
        with torch.no_grad():
            return load_runtime(CONFIG, spec, torch.device(device), Group(), kernels or Kernels())

    def play(self, runtime, slot=0):
        """From the image, prompts, camera input and seed alone."""
        given = self.settings
        rollout = Rollout(
            runtime,
            slot,
            prompt=given["prompts"][0],
            seed=given["seed"],
            frames=4 * given["chunks"] * given["chunk_frames"] - 3,
            actions=given.get("keys", ()),
            trajectory=None if "keys" in given else load_trajectory(GOLDEN / self.name),
        )
        for chunk, prompt in enumerate(given["prompt_of_chunk"]):
            if chunk and prompt != given["prompt_of_chunk"][chunk - 1]:
                rollout.controls.push(Event("switch", 0, prompt=read_prompt(runtime.spec, given["prompts"][prompt])))
            rollout.step()
            yield rollout
        runtime.close(slot)


class Rollout:
    def __init__(self, runtime, slot=0, **fields):
        fields = {"prompt": "a lake", "image": read_image(IMAGE), "size": "96x64", "seed": 1} | fields
        request = make_request(runtime.spec, CONFIG.largest, **fields)
        self.runtime, self.slot, origin = runtime, slot, request.origin
        self.controls = Controls(request.prompt, request.script(), origin.preset.chunk_frames)
        opened = Open(slot=slot, size=origin.size, seed=origin.seed, intrinsics=origin.intrinsics, preset=origin.preset)
        runtime.open(opened, *map(torch.tensor, origin.pictures))
        self.stream, self.upscale = runtime.streams[slot], request.options.upscale

    @torch.no_grad()
    def step(self):
        sample = self.controls.sample(0)
        self.motions = np.stack(sample.motions)
        self.flat_motions = [tuple(motion.flat) for motion in sample.motions]
        prompt_ids = sample.prompt and sample.prompt.ids
        self.decoded = run_chunk(self.runtime, self.slot, self.flat_motions, prompt_ids, self.upscale)
        self.frames = self.decoded.frames
        return self.frames

    def unpatch(self, tokens):
        tokens = tokens.reshape(len(self.motions), self.stream.share, -1)
        return from_patches(tokens, self.stream.grid.token_rows)

    @property
    def latents(self):
        return self.unpatch(
            self.runtime.workspace.get("clean", (len(self.motions), self.stream.share, 4 * self.stream.latent_shape[0]))
        )
