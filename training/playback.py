"""Plays a model through the engine's own chunk loop, in this process, and renders the truth to compare it with."""

from dataclasses import dataclass

import torch
from torch import Tensor

from training import walks, world
from training.dit import CHUNK
from training.export import PROMPT, to_pixels
from training.streams import SIZE
from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.config import EngineConfig
from worldreel.engine.device.group import Group
from worldreel.engine.inputs.camera import Rig, default_intrinsics
from worldreel.engine.inputs.prompt import read_prompt
from worldreel.engine.kernels import Kernels
from worldreel.engine.link.messages import Open
from worldreel.engine.ranks.direct import run_chunk
from worldreel.engine.ranks.load import load_dit, load_umt5, load_vae
from worldreel.engine.ranks.runtime import Runtime

FP32 = Kernels()


@dataclass
class Trial:
    scene: Tensor
    start: Tensor
    look: int
    keys: list[str]  # for each latent frame; the first is empty
    seed: int

    @classmethod
    def draw(cls, seed: int, chunks: int, hold: str | None = None, moving: bool = False) -> "Trial":
        """A new scene, with one key held or with random keys. With `moving`, some key is always down."""
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            scene, start = world.random_scenes(1), walks.random_poses(1, pitch_spread=1.5)
            keys, pose, held = [""], start, torch.zeros(1, 4)
            while len(keys) < chunks * CHUNK:
                held = walks.next_moves(held, pose, change=0.25 if len(keys) > 1 else 1.0)
                if held.any() or not moving:
                    keys.append(walks.keys_of(held[0]) if hold is None else hold)
                    pose = walks.advance(pose, held)
        return cls(scene, start, seed % len(world.LOOKS), keys, seed)

    def poses(self) -> Tensor:
        """One for each video frame."""
        poses = [self.start]
        for keys in self.keys[1:]:
            before = poses[-1]
            poses += [before.lerp(walks.advance(before, walks.move_of(keys)), part / 4) for part in (1, 2, 3, 4)]
        return torch.cat(poses)

    def truth(self, frames: slice = slice(None), look: int | None = None, scale: int = 1) -> Tensor:
        poses = self.poses()[frames]
        palette = world.PALETTES[[self.look if look is None else look]]
        return to_pixels(world.render(self.scene.expand(len(poses), -1, -1, -1), poses, palette, scale))


class Player:
    def __init__(self, model: str, kernels: Kernels = FP32, **preset: int) -> None:
        spec, cpu = find_model(EngineConfig.checked(model=model, **preset)), torch.device("cpu")
        with torch.no_grad():
            dit = load_dit(spec, cpu, kernels.dtype, fp8=kernels.fp8_linear)
            vae = load_vae(spec, cpu, kernels.decoder_dtype)
            self.runtime = Runtime(spec, dit, vae, load_umt5(spec, cpu, kernels.dtype), Group(), kernels)

    @torch.no_grad()
    def play(self, trial: Trial, prompts: dict[int, str] | None = None) -> Tensor:
        """uint8 frames [T, H, W, 3]. `prompts` says at which chunks, of the trained length, the prompt changes."""
        by_frame = {0: PROMPT} | {CHUNK * chunk: prompt for chunk, prompt in (prompts or {}).items()}
        rig = Rig()
        pitch = round(float(trial.start[0, 3]) / walks.PITCH_STEP)
        for _ in range(abs(pitch)):
            rig.press("i" if pitch > 0 else "k")
        motions = [tuple(rig.press(keys).ravel().tolist()) for keys in trial.keys]
        image = trial.truth(slice(1))[0].movedim(-1, 0) / 127.5 - 1
        spec, lens = self.runtime.spec, default_intrinsics(SIZE)
        self.runtime.open(Open(slot=0, size=SIZE, seed=trial.seed, intrinsics=lens, preset=spec.preset), image)
        frames, length = [], spec.preset.chunk_frames
        for start in range(0, len(motions), length):
            ids = read_prompt(spec, by_frame[start]).ids if start in by_frame else None
            made = run_chunk(self.runtime, 0, motions[start : start + length], ids)
            frames.append(torch.from_numpy(made.frames))
        self.runtime.close(0)
        return torch.cat(frames)
