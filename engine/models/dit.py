"""The causal video DiT, under its published tensor names.

Self-attention itself is not here: it needs a stream's KV window and the other ranks, so `ranks.forward` runs it
between a block's two halves. Tokens are [..., tokens, dim]. The residual stream and all norms are fp32, whatever
the type of the matmuls.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from worldreel.engine.kernels import reference
from worldreel.engine.models.key_adapter import KeyAdapter
from worldreel.engine.models.rope import rotate
from worldreel.engine.shapes import RAY_VALUES, DitShape


def to_patches(latent: Tensor) -> Tensor:
    """[..., channels, frames, h, w] to [..., frames, tokens, 4 * channels]."""
    x = latent.unflatten(-1, (-1, 2)).unflatten(-3, (-1, 2))  # channel, frame, row, a, column, b
    return x.movedim((-6, -3), (-3, -2)).flatten(-3).flatten(-3, -2)


def from_patches(tokens: Tensor, rows: int) -> Tensor:
    """The inverse of `to_patches`, for frames of this many token rows."""
    x = tokens.unflatten(-2, (rows, -1)).unflatten(-1, (-1, 2, 2))  # frame, row, column, channel, a, b
    return x.movedim((-3, -2), (-6, -3)).flatten(-2).flatten(-3, -2)


def modulate(x: Tensor, shift: Tensor, scale: Tensor, eps: float) -> Tensor:
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=eps), 1 + scale)


class Linear(nn.Linear):
    """Computes in its weights' type, on its input's device."""

    def operand(self, x: Tensor) -> tuple[Tensor, ...]:
        """The input as `multiply` takes it. Made apart, it serves several calls, and fuses with whatever made x."""
        return (x.to(self.weight.dtype),)

    def multiply(self, operand: tuple[Tensor, ...], outputs: slice = slice(None)) -> Tensor:
        (x,) = operand
        return F.linear(x, *(part[outputs].to(x.device, non_blocking=True) for part in (self.weight, self.bias)))

    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(self.operand(x))


class Attention(nn.Module):
    def __init__(self, shape: DitShape) -> None:
        super().__init__()
        self.heads = shape.heads
        self.q, self.k, self.v, self.o = (Linear(shape.dim, shape.dim) for _ in range(4))
        self.norm_q, self.norm_k = (nn.RMSNorm(shape.dim, shape.eps) for _ in range(2))

    def by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1))


class SelfAttention(Attention):
    qkv: Linear

    def fuse(self) -> None:
        """Before loading, make q, k and v one layer: at a quarter of the tokens, each alone leaves SMs idle."""
        self.qkv = Linear(self.q.in_features, 3 * self.q.out_features, device="meta")
        del self.q, self.k, self.v

    def forward(self, x: Tensor, rope: Tensor) -> list[Tensor]:
        """q, k and v, each [..., tokens, heads, head_dim]. Once fused, `Kernels.pack_qkv` does the norms and RoPE."""
        v = self.by_head(self.v(x))
        normed = self.norm_q(self.q(x).float()), self.norm_k(self.k(x).float())
        return [*(rotate(self.by_head(part), rope).to(v.dtype) for part in normed), v]


class CrossAttention(Attention):
    def keys_values(self, text: Tensor) -> Tensor:
        """[2, ..., heads, rows, head_dim]. They depend on the prompt alone."""
        v = self.v(text)
        k = self.norm_k(self.k(text).float()).to(v.dtype)
        return self.by_head(torch.stack([k, v])).transpose(-3, -2)

    def fold_output(self, text_kv: Tensor) -> Tensor:
        """Put each head's values through the output layer beforehand, which saves work if the prompt is short.

        That makes them `heads` times as wide. The result is the keys and then those, [1 + heads, *keys.shape].
        """
        keys, values = text_kv
        # A head's attention weights sum to one, so each head adds its share of the layer's bias.
        outputs = self.o(torch.block_diag(*values[0]) * self.heads) / self.heads
        return torch.cat([keys[None], outputs.view(self.heads, *keys.shape)])

    def forward(self, x: Tensor, text_kv: Tensor, bias: Tensor | None) -> Tensor:
        """`text_kv` is from `keys_values` or from `fold_output`."""
        q = self.by_head(self.norm_q(self.q(x).float()).to(text_kv.dtype)).transpose(-3, -2)
        if len(text_kv) > 2:
            assert bias is not None  # a prompt that is short enough has padding
            scores = torch.baddbmm(bias.T, text_kv[0, 0], q.mT, alpha=q.shape[-1] ** -0.5)  # [heads, rows, tokens]
            return scores.softmax(dim=1).flatten(0, 1).T @ text_kv[1:].view(-1, x.shape[-1])
        q = q[None] if q.ndim == 3 else q  # the fused kernels want a batch axis
        out = F.scaled_dot_product_attention(q, text_kv[0], text_kv[1], attn_mask=bias)
        return self.o(out.transpose(-3, -2).reshape(x.shape))


class Block(nn.Module):
    """`time` is `modulation` plus the time projection, [..., 6, dim]."""

    def __init__(self, shape: DitShape) -> None:
        super().__init__()
        dim, self.eps = shape.dim, shape.eps
        self.modulation = nn.Parameter(torch.zeros(1, 6, dim))
        self.self_attn = SelfAttention(shape)
        self.norm3 = nn.LayerNorm(dim, shape.eps)
        self.cross_attn = CrossAttention(shape)
        self.ffn = nn.Sequential(Linear(dim, shape.ffn_dim), nn.GELU("tanh"), Linear(shape.ffn_dim, dim))
        if shape.camera:
            self.cam_injector_layer1, self.cam_injector_layer2 = Linear(dim, dim), Linear(dim, dim)
            self.cam_scale_layer, self.cam_shift_layer = Linear(dim, dim), Linear(dim, dim)

    def camera(self, c: Tensor) -> tuple[Tensor, Tensor]:
        """Scale and shift. They depend on the camera alone."""
        g = c + self.cam_injector_layer2(F.silu(self.cam_injector_layer1(c)))
        return self.cam_scale_layer(g), self.cam_shift_layer(g)

    def attention_input(self, x: Tensor, time: Tensor) -> Tensor:
        shift, scale = time.split(1, dim=-2)[:2]
        return modulate(x, shift, scale, self.eps)

    def before_attention(self, x: Tensor, time: Tensor, rope: Tensor) -> list[Tensor]:
        return self.self_attn(self.attention_input(x, time), rope)

    def after_attention(
        self,
        x: Tensor,
        attended: Tensor,
        time: Tensor,
        camera: Tensor | None,
        text_kv: Tensor,
        bias: Tensor | None,
        feed_forward: Callable[[nn.Sequential, Tensor], Tensor] = reference.feed_forward,
    ) -> Tensor:
        attention_gate, shift, scale, ffn_gate = time.split(1, dim=-2)[2:]
        x = torch.addcmul(x, attention_gate, self.self_attn.o(attended))
        if camera is not None:
            x = torch.addcmul(x + camera[1], x, camera[0])
        x = x + self.cross_attn(self.norm3(x), text_kv, bias)
        return torch.addcmul(x, ffn_gate, feed_forward(self.ffn, modulate(x, shift, scale, self.eps)))


class Head(nn.Module):
    def __init__(self, shape: DitShape) -> None:
        super().__init__()
        self.eps = shape.eps
        self.modulation = nn.Parameter(torch.zeros(1, 2, shape.dim))
        self.head = Linear(shape.dim, shape.patch_values)

    def forward(self, x: Tensor, time_embedding: Tensor) -> Tensor:
        """The flow, in the order of `to_patches`. The layer itself puts the channel last."""
        shift, scale = (self.modulation[0] + time_embedding).split(1, dim=-2)
        out = self.head(modulate(x, shift, scale, self.eps))
        return out.unflatten(-1, (4, -1)).transpose(-1, -2).flatten(-2)


class Dit(nn.Module):
    key_table: Tensor  # once loaded, in place of `act_control_adapter`

    def __init__(self, shape: DitShape) -> None:
        super().__init__()
        self.shape, dim = shape, shape.dim
        self.patch_embedding = nn.Conv3d(shape.in_channels, dim, (1, 2, 2), stride=(1, 2, 2))
        self.text_embedding = nn.Sequential(Linear(shape.text_dim, dim), nn.GELU("tanh"), Linear(dim, dim))
        self.time_embedding = nn.Sequential(Linear(shape.freq_dim, dim), nn.SiLU(), Linear(dim, dim))
        self.time_projection = nn.Sequential(nn.SiLU(), Linear(dim, 6 * dim))
        self.blocks: list[Block] = nn.ModuleList(Block(shape) for _ in range(shape.layers))  # type: ignore[assignment]
        self.head = Head(shape)
        if shape.camera:
            self.patch_embedding_wancamctrl = Linear(RAY_VALUES, dim)
            self.c2ws_hidden_states_layer1, self.c2ws_hidden_states_layer2 = Linear(dim, dim), Linear(dim, dim)
        if shape.keys:
            self.act_control_adapter = KeyAdapter(dim)

    @staticmethod
    def stays_fp32(name: str) -> bool:
        return name.startswith(("time_", "head.")) or "norm" in name or name.endswith("modulation")

    @staticmethod
    def runs_rarely(name: str) -> bool:
        """Once for each prompt or schedule."""
        return name.startswith(("time_", "text_")) or ".cross_attn.k." in name or ".cross_attn.v." in name

    def embed_patches(self, patches: Tensor) -> Tensor:
        weight = self.patch_embedding.weight.flatten(1)  # kernel = stride, so the convolution is a linear layer
        return F.linear(patches.to(weight.dtype), weight, self.patch_embedding.bias).float()

    def embed_camera(self, rays: Tensor) -> Tensor:
        c = self.patch_embedding_wancamctrl(rays)
        return c + self.c2ws_hidden_states_layer2(F.silu(self.c2ws_hidden_states_layer1(c)))

    def embed_time(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """For float64 timesteps [...]: the head's embedding [..., 1, dim] and the blocks' projection [..., 6, dim]."""
        half = self.shape.freq_dim // 2
        angles = t[..., None] * 10000.0 ** (-torch.arange(half, dtype=torch.float64, device=t.device) / half)
        embedding = self.time_embedding(torch.cat([angles.cos(), angles.sin()], dim=-1))
        return embedding.unsqueeze(-2), self.time_projection(embedding).unflatten(-1, (6, -1))
