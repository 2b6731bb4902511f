"""Trains a demo model's upscaler, on its own decoded frames against the renderer: `python -m training.upscaler`."""

import math
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from training import latents, vae, walks, world
from training.export import WEIGHTS, to_pixels
from training.loop import Stage, train
from worldreel.engine.checkpoints.upscaler import OWN_UPSCALER
from worldreel.engine.models.upscaler import Upscaler

SCALE = 4
WIDTH, DEPTH = 16, 6  # a key waits for four frames of it, on one core
BATCH = 8
# Each with the weight of its loss for flicker. The first learns to sharpen, and the second to keep steady.
STAGES = {
    Stage("upscaler", steps=6000, rate=4e-3, cooldown=0.8, batch=BATCH): 3,
    Stage("upscaler-steady", steps=1000, rate=2e-3, cooldown=0.9, batch=BATCH): 50,
}
VIEWS = 500
CROP = 32  # in decoded pixels
ROUGHNESS = 0.5  # as a share of the error that the decoder was trained to hide

View = tuple[Tensor, Tensor]  # uint8: two decodings [2, H, W, 3], and the truth at `SCALE` times the size


@torch.no_grad()
def random_view(decoder: vae.Decoder) -> View:
    """The two decodings are of the same latents, each with other errors of the kind that a DiT leaves."""
    scene, start = world.random_scenes(1), walks.random_poses(1)
    end = walks.advance(start, walks.next_moves(torch.zeros(1, 4), start, change=1))
    phase, look = torch.randint(4, (1,)), torch.randint(len(world.LOOKS), (1,))
    exact = torch.cat([latents.describe(scene, pose, look) for pose in (start, end)]).repeat_interleave(2, dim=0)
    before, after = exact.lerp(vae.roughen(exact), ROUGHNESS).chunk(2)
    truth = world.render(scene, start.lerp(end, (phase + 1) / 4), world.PALETTES[look], SCALE)
    return to_pixels(decoder(before, after, phase.repeat(2))), to_pixels(truth[0])


def random_crop(view: View) -> View:
    top, left = (int(torch.randint(side - CROP + 1, ())) for side in (world.HEIGHT, world.WIDTH))
    small = view[0][:, top : top + CROP, left : left + CROP]
    large = view[1][SCALE * top : SCALE * (top + CROP), SCALE * left : SCALE * (left + CROP)]
    return (small.flip(-2), large.flip(-2)) if torch.rand(()) < 0.5 else (small, large)


def random_batch(views: list[View]) -> tuple[Tensor, Tensor]:
    """Channels first, in [0, 1]."""
    crops = [random_crop(views[index]) for index in torch.randint(len(views), (BATCH,)).tolist()]
    small, large = (torch.stack(side).movedim(-1, -3) / 255 for side in zip(*crops, strict=True))
    return small, large


class Learner(nn.Module):
    flicker_weight: float

    def __init__(self) -> None:
        super().__init__()
        self.upscaler = Upscaler(WIDTH, DEPTH, SCALE)
        first, *hidden, last = (layer for layer in self.upscaler.body if isinstance(layer, nn.Conv2d))
        for layer in (first, *hidden):
            nn.init.kaiming_normal_(layer.weight, a=0.25)
        # Edges are faint beside the colours themselves, so most of the first filters start out blind to flat colour.
        edges = first.weight.data[WIDTH // 4 :]
        edges.sub_(edges.mean((2, 3), keepdim=True)).mul_(3)
        first.bias.data = -0.5 * first.weight.data.sum((1, 2, 3))  # type: ignore[union-attr]
        last.weight.data *= 0.05

    def forward(self, small: Tensor, large: Tensor) -> dict[str, Tensor]:
        made = self.upscaler(small.flatten(0, 1)).unflatten(0, (-1, 2))
        truth = large.unflatten(3, (-1, SCALE)).unflatten(2, (-1, SCALE)).permute(0, 2, 4, 1, 3, 5).contiguous()
        error = made - truth[:, None]
        return {
            # Squared error for PSNR, and absolute error to keep flat areas clean.
            "error": 100 * error.square().mean() + 2 * error.abs().mean(),
            # What differs between two decodings of one view would flicker in a video, so it must not be sharpened.
            "flicker": self.flicker_weight * made.diff(dim=1).abs().mean(),
        }


def main(
    model: Annotated[Path, typer.Option(help="A folder written by the trainer, which gains the upscaler.")] = Path(
        "runs/demo/model"
    ),
    run: Annotated[Path, typer.Option(help="Holds the checkpoint and the receipt.")] = Path("runs/demo"),
    seed: Annotated[int, typer.Option(min=0, max=999, help="Larger seeds belong to the evaluation.")] = 0,
    length: Annotated[float, typer.Option(min=1e-3, help="Multiplies the numbers of steps and of views.")] = 1.0,
) -> None:
    """Train the upscaler on a CPU, or carry on from the checkpoint of an earlier run."""
    run.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(seed)
    decoder = vae.deflate(load_file(model / "vae" / WEIGHTS)).decoder
    views = [random_view(decoder) for _ in range(math.ceil(length * VIEWS))]
    torch.manual_seed(seed + 1)
    learner = Learner().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    batch, cpu = partial(random_batch, views), torch.device("cpu")
    for stage, weight in STAGES.items():
        learner.flicker_weight = weight
        train(stage.scaled(length), learner, batch, run, device=cpu, compiled=False)
    (model / OWN_UPSCALER).parent.mkdir(exist_ok=True)
    weights = {name: weight.half().contiguous() for name, weight in learner.upscaler.state_dict().items()}
    save_file(weights, model / OWN_UPSCALER)


if __name__ == "__main__":
    typer.run(main)
