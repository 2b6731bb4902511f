"""Training data for the DiT: a pool of running streams, of which one batch advances by a chunk each step.

A stream keeps its KV window between steps, as in the engine. Its last chunk is often the model's own prediction and not
the renderer's truth, so the model learns to mend its own errors instead of piling them up.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from training import latents, walks, world
from training.dit import CHUNK, LATENT_SCALE, PRESET, SHAPE
from training.latents import PATCH_VALUES
from training.noise import add_noise, blur_look
from worldreel.engine.inputs.camera import default_intrinsics
from worldreel.engine.models.dit import to_patches
from worldreel.engine.models.rays import pixel_directions
from worldreel.engine.models.rope import rope_table
from worldreel.engine.shapes import WAN21_LATENTS, Grid, Size

BATCH, GROUPS = 16, 8
SIZE = Size(world.WIDTH, world.HEIGHT)
TOKENS = Grid(SIZE, WAN21_LATENTS).tokens
MEAN_RAYS = pixel_directions(SIZE, default_intrinsics(SIZE)).mean(-1)
SINK_CHUNKS = PRESET.sink // CHUNK
OLDER_CHUNKS = PRESET.window // CHUNK - 2  # the window, less the last chunk and the current one
STEP_ODDS = torch.tensor([0.3, 0.15, 0.2, 0.35])
OWN_ODDS = torch.tensor([0.25, 0.4, 1.0, 1.0])  # early steps give blurrier chunks than the sampler ever commits
SLIP_MENDED = 0.08  # per latent frame; see `Streams.walk`


def patches_of(latent: Tensor) -> Tensor:
    """[..., channels, h, w] to [..., tokens, 4 * channels], at the scale the DiT works in."""
    return LATENT_SCALE * to_patches(latent.unsqueeze(-3)).squeeze(-3)


class Streams:
    """With `windowed`, the whole window is attended to. Without, only the last frame is, at under half the cost."""

    def __init__(
        self,
        state: dict[str, Tensor],
        encode: Callable[[Tensor], Tensor],
        prompts: tuple[Tensor, Tensor, Tensor],
        windowed: bool,
        own_share: float,
    ) -> None:
        self.state, self.encode, self.windowed, self.own_share = state, encode, windowed, own_share
        self.text, self.text_bias, self.named_looks = prompts
        self.grey = F.pad(patches_of(encode(torch.zeros(1, 3, world.HEIGHT, world.WIDTH))), (16, 0))
        self.prefix = "window." if windowed else "frame."
        older = OLDER_CHUNKS * CHUNK * TOKENS * windowed
        fields = {name: torch.zeros(BATCH, dtype=torch.long) for name in ("chunk", "frame", "look", "prompt")}
        fields |= {
            "scene": world.random_scenes(BATCH),
            "pose": torch.zeros(BATCH, 4),
            "slip": torch.zeros(BATCH, 4),
            "held": torch.zeros(BATCH, 4),
            "patches": torch.zeros(BATCH, CHUNK, TOKENS, 4 * SHAPE.in_channels),
            "rays": torch.zeros(BATCH, CHUNK, TOKENS, 6),
            "cache": torch.zeros(SHAPE.layers, 2, BATCH, SHAPE.heads, older, SHAPE.head_dim, dtype=torch.bfloat16),
        }
        self.names = list(fields)
        state |= {self.prefix + name: torch.stack([value] * GROUPS) for name, value in fields.items()}

    def restart(self, s: dict[str, Tensor], fresh: Tensor) -> Tensor:
        """Begin new scenes in these streams, and return the condition of their first frames."""
        count = int(fresh.sum())
        scenes, poses = world.random_scenes(count), walks.random_poses(count)
        steep, foreign = torch.rand(count) < 0.15, torch.rand(count) < 0.15
        poses[steep] = walks.random_poses(int(steep.sum()), pitch_spread=12)
        poses[foreign, 3] = 0
        looks = torch.randint(len(world.LOOKS), (count,))
        pictures = world.render(scenes, poses, world.PALETTES[looks])
        # People will start from photographs. Whatever the picture, the stream must find its way into the world.
        blotches = sum(
            F.interpolate(torch.randn(count, 3, side, side) * 0.3, pictures.shape[2:], mode="bilinear")
            for side in (1, 3, 12)
        )
        share = (foreign * 2 * torch.rand(count)).clamp(max=1)[:, None, None, None]
        encoded = self.encode(pictures * (1 - share) + blotches * share)
        nearest = (encoded[:, -2:].mean((2, 3)) @ latents.LOOK_CODES.T).argmax(1)
        s["scene"][fresh], s["pose"][fresh], s["look"][fresh] = scenes, poses, torch.where(foreign, nearest, looks)
        s["frame"][fresh] = 0
        return F.pad(patches_of(encoded), (16, 0), value=1.0)

    def walk(self, s: dict[str, Tensor], fresh: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Move each camera through a chunk: the poses to draw, its tokens' mean rays, and the keys summed so far.

        The picture's pitch can slip from the camera's, as small errors add up. A step forward or back gives the
        camera's pitch away, so some streams are given a slip, which shrinks with each such step.
        """
        slip = s["slip"]
        slip[fresh] = 0
        pitch = s["pose"][:, 3]
        slipped = (pitch + 0.2 * torch.randn(BATCH)).clamp(-1.4, 1.4) - pitch
        slip[:, 3] = torch.where(torch.rand(BATCH) < 0.15, slipped, slip[:, 3])
        cameras, poses, moves = [s["pose"] + slip], [], []
        for frame in range(CHUNK):
            # Live keys change between chunks. Scripts may also change within one.
            s["held"][:] = walks.next_moves(s["held"], cameras[-1], change=0.1 if frame else 0.5)
            moves.append(s["held"] * ~(fresh[:, None] & (frame == 0)))
            cameras.append(walks.advance(cameras[-1], moves[-1]))
            slip *= 1 - SLIP_MENDED * moves[-1][:, 1:2].abs()
            poses.append(cameras[-1] - slip)
        s["pose"][:] = poses[-1]
        path = torch.stack(cameras, 1)
        rotation, translation = walks.motion(path[:, :-1], path[:, 1:])
        turned = MEAN_RAYS @ rotation.mT
        rays = torch.cat([translation[:, :, None].expand_as(turned), turned], -1)
        return torch.stack(poses, 1), rays, torch.stack(moves, 1).cumsum(1)

    def mask(self, chunk: Tensor, clean_frames: int) -> Tensor:
        clean, noisy = clean_frames * TOKENS, CHUNK * TOKENS
        slots = torch.arange(OLDER_CHUNKS * self.windowed).repeat_interleave(noisy)
        seen = [slots < chunk[:, None] - 1, (chunk > 0)[:, None].expand(-1, clean), torch.ones(BATCH, noisy).bool()]
        mask = torch.where(torch.cat(seen, 1), 0.0, -1e4)[:, None, None].repeat(1, 1, clean + noisy, 1)
        mask[:, :, :clean, -noisy:] = -3e4
        return mask

    def batch(self) -> tuple[Tensor, ...]:
        group = int(torch.randint(GROUPS, ()))
        s = {name: self.state[self.prefix + name][group] for name in self.names}
        s["chunk"][torch.rand(BATCH) < (0.07 if self.windowed else 0.14)] = 0
        fresh = s["chunk"] == 0
        condition = self.grey.repeat(BATCH, CHUNK, 1, 1)
        if fresh.any():
            condition[fresh, 0] = self.restart(s, fresh)
        # Once the sink is stored, most streams leap ahead, to meet it at the distances of a long session.
        leaps = (s["chunk"] == SINK_CHUNKS + 1) & (torch.rand(BATCH) < 0.6)
        s["frame"] += leaps * (4000 ** torch.rand(BATCH)).long()

        prompts = s["prompt"][:, None].repeat(1, 2 * CHUNK)  # the last chunk was committed under the old prompt
        switched = fresh | (torch.rand(BATCH) < 0.3)
        s["prompt"][switched] = torch.randint(len(self.text), (int(switched.sum()),))
        prompts[:, CHUNK:] = s["prompt"][:, None]
        named = self.named_looks[s["prompt"]]
        s["look"][:] = torch.where(named < 0, s["look"], named)

        poses, rays, travelled = self.walk(s, fresh)
        scenes, looks = (s[name].repeat_interleave(CHUNK, 0) for name in ("scene", "look"))
        target = patches_of(latents.describe(scenes, poses.flatten(0, 1), looks)).unflatten(0, (BATCH, CHUNK))
        step = torch.multinomial(STEP_ODDS, BATCH, replacement=True)
        noisy = add_noise(blur_look(target, 2.0), step)
        self.pending = s, step, torch.cat([target, condition], -1), rays

        clean = CHUNK if self.windowed else 1
        frames = s["frame"][:, None] + torch.arange(-clean, CHUNK)
        rows, columns = torch.cartesian_prod(torch.arange(SIZE.height // 16), torch.arange(SIZE.width // 16)).T
        levels = F.pad(step[:, None].expand(-1, CHUNK), (clean, 0), value=PRESET.steps)
        return (
            torch.cat([blur_look(s["patches"][:, -clean:], 0.35), torch.cat([noisy, condition], -1)], 1),
            torch.cat([s["rays"][:, -clean:], rays], 1),
            rope_table(SHAPE.head_dim, frames[..., None], rows, columns),
            F.one_hot(levels, PRESET.steps + 1).float(),
            self.text[prompts[:, CHUNK - clean :]],
            self.text_bias[prompts[:, CHUNK - clean :]],
            s["cache"],
            self.mask(s["chunk"], clean),
            target,
            travelled,
        )

    def feedback(self, outputs: dict[str, Tensor]) -> None:
        """Store the keys just committed, and make the chunk just denoised each stream's last."""
        s, step, patches, rays = self.pending
        own = torch.rand(BATCH) < self.own_share * OWN_ODDS[step]
        patches[own, :, :, :PATCH_VALUES] = outputs["clean"][own].clamp(-12, 12)
        if self.windowed:
            slots = s["cache"].unflatten(-2, (OLDER_CHUNKS, -1))
            for stream, last in enumerate((s["chunk"] - 1).tolist()):
                slot = min(last, SINK_CHUNKS + (last - SINK_CHUNKS) % (OLDER_CHUNKS - SINK_CHUNKS))
                if last >= 0:
                    slots[:, :, stream, :, slot] = outputs["committed"][:, :, stream]
        s["patches"][:], s["rays"][:] = patches, rays
        s["chunk"] += 1
        s["frame"] += CHUNK
