"""Linear layers for a CPU, whose weights are kept only in the layout that a matmul library reads.

A plain matmul rearranges its weights on every call, which is a tenth of its time or more when tokens are few.
"""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor, nn

from worldreel.engine.heap import give_back_freed_memory

USUAL_ROWS = 288  # a hint to the libraries; the packed weights serve any number of rows
# GELU's tanh form is x * sigmoid(x * (LINEAR + CUBIC * x * x)).
GELU_LINEAR = 2 * (2 / torch.pi) ** 0.5
GELU_CUBIC = 0.044715 * GELU_LINEAR
CACHED_VALUES = 50_000  # twice this many fit in a core's second-level cache

Layer = Callable[[Tensor], Tensor]  # [rows, inputs] to [rows, outputs]


class Pack(Protocol):
    def __call__(self, weight: Tensor, bias: Tensor, gelu: bool = False) -> Layer:
        """The layer with these [outputs, inputs] weights, which it does not keep, and perhaps a GELU after it."""


def cached_rows(x: Tensor) -> int:
    """How many rows of x stay in the cache over several passes."""
    return -(-CACHED_VALUES * torch.get_num_threads() // x[0].numel())


def gelu_in_place(x: Tensor) -> None:
    """GELU's tanh form in fp32, through torch's sigmoid, which is faster than its tanh."""
    x.mul_((x * x).mul_(GELU_CUBIC).add_(GELU_LINEAR).mul_(x).sigmoid_())


def pack_for_mkl(weight: Tensor, bias: Tensor, gelu: bool = False) -> Layer:
    packed = torch.ops.mkl._mkl_reorder_linear_weight(weight, USUAL_ROWS)
    # The operator reads only the shape of the plain weights, as long as its last argument is the number of rows.
    shape_only = weight.new_empty(()).expand_as(weight)

    def layer(x: Tensor) -> Tensor:
        out = torch.ops.mkl._mkl_linear.default(x, packed, shape_only, bias, len(x))
        if gelu:
            for rows in out.split(cached_rows(out)):
                gelu_in_place(rows)
        return out

    return layer


def pack_for_onednn(weight: Tensor, bias: Tensor, gelu: bool = False) -> Layer:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, USUAL_ROWS)
    return lambda x: onednn_linear(x, packed, bias, gelu)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, gelu: bool = False) -> Tensor:
    """The weights may be packed or plain."""
    activation, form = ("gelu", "tanh") if gelu else ("none", "")
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, activation, [], form)


class PackedLinear(nn.Module):
    """Stands in for a loaded layer. Inputs are [tokens, channels].

    Packed weights cannot be sliced, so a layer whose outputs are asked for in parts is packed in parts, at `cuts`.
    """

    def __init__(self, layer: nn.Linear, pack: Pack, cuts: tuple[int, ...] = (), gelu: bool = False) -> None:
        super().__init__()
        self.dtype, self.out_features = layer.weight.dtype, layer.out_features
        bounds = zip((0, *cuts), (*cuts, layer.out_features), strict=True)
        self.parts = {start: pack(layer.weight[start:stop], layer.bias[start:stop], gelu) for start, stop in bounds}

    def operand(self, x: Tensor) -> tuple[Tensor, ...]:
        return (x.to(self.dtype),)

    def multiply(self, operand: tuple[Tensor, ...], outputs: slice = slice(None)) -> Tensor:
        """`outputs` begins and ends at a cut."""
        wanted = range(self.out_features)[outputs]
        results = [part(*operand) for start, part in self.parts.items() if start in wanted]
        return results[0] if len(results) == 1 else torch.cat(results, dim=1)

    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(self.operand(x))


def pack_feed_forward(ffn: nn.Sequential, pack: Pack) -> None:
    """The first layer takes over the GELU."""
    ffn[0], ffn[1] = PackedLinear(ffn[0], pack, gelu=True), nn.Identity()  # type: ignore[arg-type]
    ffn[2] = PackedLinear(ffn[2], pack)  # type: ignore[arg-type]


def pack_block(block: nn.Module, pack: Pack) -> None:
    """Replace the layers of a loaded block that run for every chunk."""
    # MKL leaves megabytes of each allocation untouched, which cost nothing only if they are fresh pages.
    give_back_freed_memory()
    pack_feed_forward(block.get_submodule("ffn"), pack)  # type: ignore[arg-type]
    for name in [name for name, layer in block.named_modules() if isinstance(layer, nn.Linear)]:
        if name not in ("cross_attn.k", "cross_attn.v"):
            give_back_freed_memory()
            layer: nn.Linear = block.get_submodule(name)  # type: ignore[assignment]
            cuts = (layer.in_features,) if name == "self_attn.qkv" else ()  # q, and then k with v
            block.set_submodule(name, PackedLinear(layer, pack, cuts))
