"""Linear layers in FP8, with one scale for each token and one for each output channel."""

import torch
from torch import Tensor, nn

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
# A block's matmuls that run for every chunk. Those that run once for each prompt stay in BF16.
QUANTISED = (
    *("self_attn.qkv", "self_attn.o", "cross_attn.q", "cross_attn.o", "ffn.0", "ffn.2"),
    *("cam_injector_layer1", "cam_injector_layer2", "cam_scale_layer", "cam_shift_layer"),
)


def saturate(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast. FP8 has no infinity, and would turn what is too large into NaN."""
    return (x.clamp(-FP8_MAX, FP8_MAX) if dtype == FP8 else x).to(dtype)


def quantise_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    x = x.float()
    scale = x.abs().amax(dim=-1, keepdim=True).clamp_min(1e-12) / FP8_MAX
    return saturate(x / scale, FP8), scale


def scaled_matmul_reference(x: Tensor, x_scale: Tensor, weight: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return (x.float() @ weight.float().T * x_scale * scale.T + bias).to(bias.dtype)


def scaled_matmul_cuda(x: Tensor, x_scale: Tensor, weight: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return torch._scaled_mm(x, weight.T, x_scale, scale.view(1, -1), bias, out_dtype=bias.dtype, use_fast_accum=True)


class Fp8Linear(nn.Module):
    """Takes a layer's shape and bias. Inputs are [tokens, channels], and weights come through `fill`."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        shape, device = layer.weight.shape, layer.weight.device
        self.weight = nn.Parameter(torch.empty(shape, dtype=FP8, device=device), requires_grad=False)
        self.scale = nn.Parameter(torch.empty(shape[0], 1, device=device), requires_grad=False)
        self.bias = layer.bias

    def fill(self, weight: Tensor, rows: slice = slice(None)) -> None:
        self.weight[rows], self.scale[rows] = quantise_rows(weight.to(self.weight.device))

    def operand(self, x: Tensor) -> tuple[Tensor, ...]:
        return quantise_rows(x)

    def multiply(self, operand: tuple[Tensor, ...], outputs: slice = slice(None)) -> Tensor:
        """Never compile this with some of the outputs: before torch 2.14.1, Inductor loses the bias's slice."""
        x, x_scale = operand
        matmul = scaled_matmul_cuda if x.is_cuda else scaled_matmul_reference
        return matmul(x, x_scale, self.weight[outputs], self.scale[outputs], self.bias[outputs])

    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(self.operand(x))


def quantise_block(block: nn.Module) -> None:
    """Before loading."""
    for name, layer in list(block.named_modules()):
        if name in QUANTISED:
            block.set_submodule(name, Fp8Linear(layer))  # type: ignore[arg-type]
