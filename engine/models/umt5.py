"""The UMT5 encoder under transformers' tensor names. Importing that library would more than double a restart."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from worldreel.engine.shapes import Umt5Shape


def distance_buckets(shape: Umt5Shape, length: int, device: torch.device) -> Tensor:
    """[query, key]. Half of the buckets are for later keys. Near keys get one each, and far ones share by logarithm."""
    position = torch.arange(length, device=device)
    offset = position - position[:, None]
    side, distance = shape.relative_attention_num_buckets // 2, offset.abs()
    near = side // 2
    reach = (distance.clamp(min=near) / near).log() / math.log(shape.relative_attention_max_distance / near)
    far = (near + (reach * (side - near)).long()).clamp(max=side - 1)
    return (offset > 0) * side + torch.where(distance < near, distance, far)


class Attention(nn.Module):
    def __init__(self, shape: Umt5Shape) -> None:
        super().__init__()
        self.heads, inner = shape.num_heads, shape.num_heads * shape.d_kv
        self.q, self.k, self.v = (nn.Linear(shape.d_model, inner, bias=False) for _ in range(3))
        self.o = nn.Linear(inner, shape.d_model, bias=False)
        self.relative_attention_bias = table(shape.relative_attention_num_buckets, shape.num_heads)

    def forward(self, x: Tensor, buckets: Tensor) -> Tensor:
        q, k, v = (layer(x).unflatten(1, (self.heads, -1)).transpose(0, 1) for layer in (self.q, self.k, self.v))
        scores = q @ k.mT + self.relative_attention_bias(buckets).permute(2, 0, 1)  # T5 does not scale them
        return self.o((scores.float().softmax(-1).to(v.dtype) @ v).transpose(0, 1).flatten(1))


class FeedForward(nn.Module):
    def __init__(self, shape: Umt5Shape) -> None:
        super().__init__()
        self.wi_0, self.wi_1 = (nn.Linear(shape.d_model, shape.d_ff, bias=False) for _ in range(2))
        self.wo = nn.Linear(shape.d_ff, shape.d_model, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.wo(F.gelu(self.wi_0(x), approximate="tanh") * self.wi_1(x))


class Block(nn.Module):
    def __init__(self, shape: Umt5Shape) -> None:
        super().__init__()
        halves = {"SelfAttention": Attention(shape), "DenseReluDense": FeedForward(shape)}
        self.layer = nn.ModuleList(
            nn.ModuleDict({name: half, "layer_norm": nn.RMSNorm(shape.d_model, shape.layer_norm_epsilon)})
            for name, half in halves.items()
        )

    def forward(self, x: Tensor, buckets: Tensor) -> Tensor:
        first, second = self.layer
        x = x + first.SelfAttention(first.layer_norm(x), buckets)  # type: ignore[operator]
        return x + second.DenseReluDense(second.layer_norm(x))  # type: ignore[operator]


class Encoder(nn.Module):
    def __init__(self, shape: Umt5Shape) -> None:
        super().__init__()
        self.block = nn.ModuleList(Block(shape) for _ in range(shape.num_layers))
        self.final_layer_norm = nn.RMSNorm(shape.d_model, shape.layer_norm_epsilon)


class Umt5(nn.Module):
    def __init__(self, shape: Umt5Shape) -> None:
        super().__init__()
        self.shape, self.shared, self.encoder = shape, table(shape.vocab_size, shape.d_model), Encoder(shape)

    def forward(self, ids: list[int]) -> Tensor:
        """[len(ids), width]. The model masks its padding and then zeroes those rows, so they need not be run at all."""
        device = self.shared.weight.device
        x = self.shared(torch.tensor(ids).to(device, non_blocking=True))
        buckets = distance_buckets(self.shape, len(ids), device)
        for block in self.encoder.block:
            x = block(x, buckets)
        return self.encoder.final_layer_norm(x)


def table(rows: int, width: int) -> nn.Embedding:
    """Left empty: a random fill on the meta device would import torch's compiler, which takes seconds."""
    return nn.Embedding.from_pretrained(torch.empty(rows, width))
