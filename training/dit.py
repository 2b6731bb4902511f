"""Runs the engine's DiT on a batch of streams: the commit of one chunk and a denoising step of the next, together.

To spend a small budget well, some layers are left at zero and skipped here: the camera injectors, and cross-attention
in all blocks but one. The ray embedding reads only a token's mean ray. `finished` gives the plain equivalent.
"""

import copy
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from training import latents
from training.latents import PATCH_VALUES
from training.prompts import TEXT_DIM
from worldreel.engine.models.dit import Block, Dit
from worldreel.engine.presets import shifted
from worldreel.engine.shapes import DitShape

SHAPE = DitShape(heads=4, head_dim=40, layers=6, ffn_dim=384, text_dim=TEXT_DIM)
PRESET = shifted(5.0)
CHUNK = PRESET.chunk_frames
LATENT_SCALE = 2.5  # above 1, so that the four steps, all of them very noisy, still reach fine detail
TEXT_BLOCK = 1
PROBE_BLOCK = 1
RAY_GAINS = torch.tensor([1.0, 1.0, 1.0, 15.0, 15.0, 0.0])  # a turn moves a ray by only 0.1
# How much each field's error counts, the look last.
FIELD_WEIGHTS = torch.tensor([3.0, 1.0, 1.2, 0.5, 2.0, 1.0])
FIELD_CHANNELS = torch.tensor([*map(len, latents.SAMPLES.values()), 2])
FIELD_MEANS = (torch.eye(6) / (4 * FIELD_CHANNELS)).repeat_interleave(4 * FIELD_CHANNELS, 0)


class Skipped(nn.Module):
    def forward(self, *_: Tensor) -> float:
        return 0.0


def look_nearby(block: Block) -> None:
    """Start each head on one neighbour of the token, a frame or two back: constant q and k, turned by RoPE."""
    space = SHAPE.head_dim // 6
    parts = [(SHAPE.head_dim // 2 - 2 * space, [1.0, 4.0, 4.0, 3.0]), (space, [3.5, 4.0]), (space, [3.5, 4.0])]
    speeds = torch.cat([10000.0 ** (-torch.arange(pairs) / pairs) for pairs, _ in parts])
    strength = torch.cat([F.pad(torch.tensor(logits), (0, pairs - len(logits))) for pairs, logits in parts])
    radius = (strength / strength.sum() * SHAPE.head_dim).sqrt()
    offsets = torch.tensor([[-1.5, 0, -0.6], [-1.5, 0, 0.6], [-1.5, -0.6, 0], [-1.5, 0.6, 0]])
    angles = offsets.repeat_interleave(torch.tensor([pairs for pairs, _ in parts]), 1) * speeds
    attention = block.self_attn
    for layer, norm, angle in ((attention.q, attention.norm_q, angles), (attention.k, attention.norm_k, 0 * angles)):
        layer.bias.copy_(torch.view_as_real(torch.polar(radius.expand_as(angle), angle)).flatten())
        layer.weight.mul_(0.4)
        norm.weight.fill_(2.2)


@torch.no_grad()
def initialise(dit: Dit) -> None:
    for layer in dit.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.normal_(std=layer.in_features**-0.5)
            layer.bias.zero_()
    silent = [dit.time_projection[1], dit.time_embedding[2], dit.c2ws_hidden_states_layer2, dit.head.head]
    for block in dit.blocks:
        look_nearby(block)
        block.modulation[0, [2, 5]] = 1.0
        silent += [block.self_attn.o, block.cross_attn.o, block.ffn[2], block.cam_scale_layer, block.cam_shift_layer]
    for layer in silent:
        layer.get_parameter("weight").zero_()
    dit.time_embedding[2].get_parameter("weight").normal_(std=0.02)
    # The flow is (x - x0) / sigma, so the noise must reach the output untouched. It gets 64 channels of its own,
    # and a large constant in the others keeps the layer norms close to linear.
    embedding, identity = dit.patch_embedding.weight.view(SHAPE.dim, -1), torch.eye(PATCH_VALUES)
    embedding.zero_()
    embedding[:PATCH_VALUES, :PATCH_VALUES] = 0.5 * identity
    embedding[PATCH_VALUES:, PATCH_VALUES:].normal_(std=0.04)
    dit.get_parameter("patch_embedding.bias").zero_()[PATCH_VALUES:] = 2.0 * (-1) ** torch.arange(SHAPE.dim - 64)
    dit.head.head.weight[:, :PATCH_VALUES] = 3.2 * identity.unflatten(0, (-1, 4)).transpose(0, 1).flatten(0, 1)


class StreamingDit(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.dit = Dit(SHAPE)
        initialise(self.dit)
        self.dit.patch_embedding_wancamctrl = type(self.dit.patch_embedding_wancamctrl)(6, SHAPE.dim)
        for index, block in enumerate(self.dit.blocks):
            del block.cam_injector_layer1, block.cam_injector_layer2
            if index != TEXT_BLOCK:
                block.cross_attn, block.norm3 = Skipped(), nn.Identity()  # type: ignore[assignment]
        self.probe = nn.Linear(SHAPE.dim, 4)  # reads off how far the camera has gone, which speeds up learning to warp

    def forward(
        self,
        patches: Tensor,  # [B, frames, tokens, 144]: clean frames of the last chunk, then the noisy chunk
        rays: Tensor,  # [B, frames, tokens, 6]
        rope: Tensor,  # [2, B, frames, tokens, pairs]
        level: Tensor,  # [B, frames, 5], one-hot: the four steps and the commit
        text: Tensor,  # [B, frames, rows, width]
        text_bias: Tensor,  # [B, frames, rows]
        cache: Tensor,  # [layers, 2, B, heads, older tokens, head_dim]
        mask: Tensor,  # [B, 1, frames * tokens, older tokens + frames * tokens], added to the logits
        target: Tensor,  # [B, 3, tokens, 64]
        travelled: Tensor,  # [B, 3, 4]
    ) -> dict[str, Tensor]:
        dit, device, tokens = self.dit, patches.device, patches.shape[2]
        with torch.autocast(device.type, enabled=False):
            timesteps = torch.tensor([*PRESET.timesteps, 0.0], dtype=torch.float64, device=device)
            head_time, time = ((level @ t.flatten(1)).unflatten(-1, t.shape[1:]) for t in dit.embed_time(timesteps))
        x = dit.embed_patches(patches)
        c = dit.embed_camera(rays * RAY_GAINS.to(device))
        text_kv = dit.blocks[TEXT_BLOCK].cross_attn.keys_values(dit.text_embedding(text))
        committed = []
        for index, block in enumerate(dit.blocks):
            block_time = block.modulation + time
            q, k, v = (t.flatten(1, 2).transpose(1, 2) for t in block.before_attention(x, block_time, rope))
            if cache.shape[-2]:
                committed.append(torch.stack([k, v])[..., : -CHUNK * tokens, :].detach())
                k, v = torch.cat([cache[index, 0], k], 2), torch.cat([cache[index, 1], v], 2)
            if index == SHAPE.layers - 1:  # the commit's output is unused
                x, c, block_time = x[:, -CHUNK:], c[:, -CHUNK:], block_time[:, -CHUNK:]
                q, mask = q[:, :, -CHUNK * tokens :], mask[:, :, -CHUNK * tokens :]
            # Spelled out, as PyTorch's fused CPU attention is three times slower in bf16 at this size.
            weights = (((q / math.sqrt(SHAPE.head_dim)) @ k.mT).float() + mask).softmax(-1)
            attended = (weights.to(v.dtype) @ v).transpose(1, 2).reshape(x.shape)
            camera = (block.cam_scale_layer(c), block.cam_shift_layer(c))
            x = block.after_attention(x, attended, block_time, camera, text_kv, text_bias[:, :, None, None])  # type: ignore[arg-type]
            if index == PROBE_BLOCK:
                guess = self.probe(x[:, -CHUNK:]).float()

        with torch.autocast(device.type, enabled=False):
            sigma = (level[:, -CHUNK:] @ timesteps.float() / 1000)[..., None, None]
            clean = patches[:, -CHUNK:, :, :PATCH_VALUES] - sigma * dit.head(x, head_time[:, -CHUNK:])
            # The root, taken for each token and field, keeps what cannot be foreseen from drowning what can.
            error = (((clean - target) / LATENT_SCALE).square() @ FIELD_MEANS.to(device) + 1e-4).sqrt()
            outputs = {"x0": (error * FIELD_WEIGHTS.to(device)).sum(-1).mean(), "clean": clean.detach()}
            outputs["probe"] = 0.1 * (guess - travelled[:, :, None]).square().mean()
        return outputs | ({"committed": torch.stack(committed)} if committed else {})

    @torch.no_grad()
    def finished(self) -> Dit:
        """The published architecture, with the skipped layers filled in as zeros."""
        weights = copy.deepcopy(self.dit.state_dict())
        name = "patch_embedding_wancamctrl.weight"
        weights[name] = (weights[name] * RAY_GAINS / 256).repeat_interleave(256, 1)
        dit = Dit(SHAPE)
        dit.load_state_dict({name: torch.zeros_like(tensor) for name, tensor in dit.state_dict().items()} | weights)
        return dit.eval()

    def take_up(self, weights: dict[str, Tensor]) -> None:
        """The inverse of `finished`. The probe is no part of a model, and starts from zero."""
        name = "patch_embedding_wancamctrl.weight"
        rays = 256 * weights[name][:, ::256].float() / RAY_GAINS.clamp(min=1)
        self.dit.load_state_dict({name: weights[name] for name in self.dit.state_dict()} | {name: rays})
        nn.init.zeros_(self.probe.weight)
