"""Trains the Wan VAE through a 2D stand-in that holds only the kernel taps the demo uses.

The encoder reads the last of a latent's four frames. The decoder reads two neighbouring latents and draws the frames
between them. `inflate` pads the result with zeros into the real 3D network, which then computes the same thing.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from training import latents, walks, world

CONFIG: dict[str, Any] = {
    "base_dim": 12,
    "decoder_base_dim": 16,
    "dim_mult": [1, 2, 3, 4],
    "num_res_blocks": 1,
    "z_dim": 16,
    "temperal_downsample": [False, True, True],
}
BATCH = 8


def conv(inputs: int, outputs: int, size: int = 3) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, size, padding=size // 2)
    nn.init.normal_(layer.weight, std=(inputs * size * size) ** -0.5)
    return layer


class Norm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(width, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.rsqrt(x.float().square().mean(1, keepdim=True) + 1e-12) * self.gamma


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, size: int = 3) -> None:
        super().__init__()
        self.norm1, self.conv1 = Norm(inputs), conv(inputs, outputs, size)
        self.norm2, self.conv2 = Norm(outputs), conv(outputs, outputs, size)
        self.conv_shortcut = conv(inputs, outputs, 1) if inputs != outputs else nn.Identity()
        self.conv2.weight.data *= 0.1

    def forward(self, x: Tensor) -> Tensor:
        return self.conv_shortcut(x) + self.conv2(F.silu(self.norm2(self.conv1(F.silu(self.norm1(x))))))


class Stage(nn.Module):
    def __init__(self, inputs: int, outputs: int, size: int = 3) -> None:
        super().__init__()
        self.resnets = nn.Sequential(Residual(inputs, outputs, size), Residual(outputs, outputs, size))
        self.upsamplers = nn.ModuleList()

    def forward(self, x: Tensor) -> Tensor:
        return self.resnets(x)


class Down(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        layer = nn.Conv2d(width, width, 3, stride=2)
        layer.weight.data = 0.3 * layer.weight.data + torch.eye(width)[..., None, None] / 9
        self.resample = nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), layer)

    def forward(self, x: Tensor) -> Tensor:
        return self.resample(x)


class Up(nn.Module):
    def __init__(self, width: int, in_time: bool) -> None:
        super().__init__()
        layer, tent = conv(width, width // 2), torch.tensor([0.25, 0.5, 0.25])
        mix = torch.randn(width // 2, width, 1, 1) * width**-0.5
        layer.weight.data = 0.1 * layer.weight.data + mix * torch.outer(tent, tent)  # starts as bilinear upsampling
        self.resample = nn.Sequential(nn.Upsample(scale_factor=2.0), layer)
        self.time_conv = conv(width, 2 * width, 1) if in_time else None
        if self.time_conv is not None:
            self.time_conv.weight.data = 0.2 * self.time_conv.weight.data
            self.time_conv.weight.data += torch.eye(width).repeat(2, 1)[..., None, None]

    def forward(self, x: Tensor, late: Tensor, first: Tensor) -> Tensor:
        if self.time_conv is not None:
            earlier, later = self.time_conv(x).chunk(2, 1)
            x = torch.where(first, x, torch.where(late, later, earlier))
        return self.resample(x)


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        a, b, c, d = (CONFIG["base_dim"] * factor for factor in CONFIG["dim_mult"])
        self.conv_in = conv(3, a, 1)
        self.down_blocks = nn.Sequential(
            Residual(a, a, 1), Down(a), Residual(a, b, 1), Down(b), Residual(b, c), Down(c), Residual(c, d)
        )
        self.mid_block = Stage(d, d)
        self.norm_out, self.conv_out = Norm(d), conv(d, 16)

    def forward(self, pictures: Tensor) -> Tensor:
        return self.conv_out(F.silu(self.norm_out(self.mid_block(self.down_blocks(self.conv_in(pictures))))))


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        a, b, c, d = (CONFIG["decoder_base_dim"] * factor for factor in CONFIG["dim_mult"])
        self.conv_in = conv(32, d)
        self.mid_block = Stage(d, d, 1)
        stages = [Stage(d, d), Stage(d // 2, c), Stage(c // 2, b, 1), Stage(b // 2, a, 1)]
        for stage, up in zip(stages, [Up(d, True), Up(c, True), Up(b, False)], strict=False):
            stage.upsamplers.append(up)
        self.up_blocks = nn.ModuleList(stages)
        self.norm_out, self.conv_out = Norm(a), conv(a, 3, 1)

    def forward(self, before: Tensor, latent: Tensor, phase: Tensor) -> Tensor:
        """Frame `phase` (0-3) of `latent`. Phase -1 is a stream's first frame, which has nothing before it."""
        phase = phase[:, None, None, None]
        first = phase < 0
        x = torch.cat([before * ~first, latent], 1).contiguous(memory_format=torch.channels_last)
        x = self.mid_block(self.conv_in(x))
        for stage, late in zip(self.up_blocks, [phase >= 2, phase % 2 == 1, first, first], strict=True):
            x = stage(x)
            for up in stage.get_submodule("upsamplers").children():
                x = up(x, late, first)
        return self.conv_out(F.silu(self.norm_out(x)))


class FlatVAE(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = Encoder(), Decoder()

    def forward(
        self, before: Tensor, after: Tensor, phase: Tensor, pictures: Tensor, inputs: Tensor, codes: Tensor
    ) -> dict[str, Tensor]:
        error = self.decoder(before, after, phase).float() - pictures
        # Squared error for PSNR, and absolute error to keep flat areas clean.
        return {
            "decoder": error.square().mean() + 0.1 * error.abs().mean(),
            "encoder": F.smooth_l1_loss(self.encoder(inputs).float(), codes, beta=0.2),
        }


def roughen(latent: Tensor) -> Tensor:
    """Add the kind of error a DiT leaves, white and blocky, so that the decoder learns to hide it."""
    blocks = F.interpolate(torch.randn(len(latent), 16, latents.ROWS // 2, latents.COLUMNS // 2), scale_factor=2.0)
    noise = (torch.randn_like(latent) + 0.6 * blocks) * torch.rand(len(latent), 1, 1, 1) * 0.12
    noise[:, latents.ELEVATION_CHANNEL] *= 0.6
    return latent + noise


def batch() -> tuple[Tensor, ...]:
    scenes, start = world.random_scenes(BATCH), walks.random_poses(BATCH)
    start[0] = walks.random_poses(1, pitch_spread=12)
    end = walks.advance(start, walks.next_moves(torch.zeros(BATCH, 4), start, change=1))
    phase = torch.where(torch.rand(BATCH) < 0.06, -1, torch.randint(4, (BATCH,)))
    share = (phase % 4 + 1)[:, None] / 4
    look = torch.randint(len(world.LOOKS), (BATCH,))
    old_look = torch.where(torch.rand(BATCH) < 0.03, look.roll(1), look)  # a prompt switch fades over four frames
    poses = start.lerp(end, share)
    pictures = world.render(scenes, poses, world.PALETTES[old_look].lerp(world.PALETTES[look], share[..., None]))
    pictures = pictures.contiguous(memory_format=torch.channels_last)
    before, after, codes = latents.describe(
        scenes.repeat(3, 1, 1, 1), torch.cat([start, end, poses]), torch.cat([old_look, look, look])
    ).chunk(3)
    inputs, codes = pictures + 0.02 * torch.randn(BATCH, 3, 1, 1), codes.clone()
    inputs[-1], codes[-1] = 0, latents.grey_latent()
    return roughen(before), roughen(after), phase, pictures, inputs, codes


def inflate(flat: FlatVAE, scale: float) -> Any:
    """The same function as a diffusers AutoencoderKLWan, whose normalised latents are `scale` times ours."""
    from diffusers import AutoencoderKLWan

    vae = AutoencoderKLWan(**CONFIG, latents_mean=[0.0] * 16, latents_std=[1 / scale] * 16)
    full = {name: torch.zeros_like(tensor) for name, tensor in vae.state_dict().items()}
    for name, tensor in full.items():
        if name.endswith("quant_conv.weight") or (name.startswith("encoder") and name.endswith("time_conv.weight")):
            tensor[:, :, -1, 0, 0] = torch.eye(len(tensor))
    for name, tensor in flat.state_dict().items():
        target = full[name][: len(tensor)]  # the encoder's second 16 outputs are the log variance
        if target.ndim < 5:
            target.copy_(tensor.reshape(target.shape))
            continue
        taps = torch.stack(tensor.chunk(2, 1), 2) if name == "decoder.conv_in.weight" else tensor[:, :, None]
        margin = (target.shape[-1] - taps.shape[-1]) // 2
        target.copy_(F.pad(taps, (margin, margin, margin, margin, target.shape[2] - taps.shape[2], 0)))
    full["encoder.conv_out.bias"][16:] = -20.0
    vae.load_state_dict(full)
    return vae.eval()


def deflate(full: dict[str, Tensor]) -> FlatVAE:
    """The inverse of `inflate`, from the real network's weights."""
    flat = FlatVAE()
    for name, tensor in flat.state_dict().items():
        source = full[name][: len(tensor)]
        if source.ndim == 5:
            margin, size = (source.shape[-1] - tensor.shape[-1]) // 2, tensor.shape[-1]
            taps = source[:, :, -(tensor.shape[1] // source.shape[1]) :, margin : margin + size, margin : margin + size]
            source = taps.transpose(1, 2)
        tensor.copy_(source.reshape(tensor.shape))
    return flat
