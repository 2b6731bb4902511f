"""Muon for the hidden matrices and Adam for the rest: far fewer steps than Adam alone at this size."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn


def has_bf16(device: torch.device) -> bool:
    """A CPU without bf16 arithmetic emulates it many times slower than fp32."""
    return device.type == "cuda" or bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push the singular values of each matrix in a stack towards 1 (Keller Jordan's Newton-Schulz iteration)."""
    tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.mT if tall else matrices
    x = (x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-12)).to(torch.bfloat16 if has_bf16(x.device) else x.dtype)
    x = x.contiguous()
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x


class Optimizer:
    """torch.optim.Muon takes no convolutions, and on a CPU it is quicker to treat matrices of one shape together."""

    def __init__(self, model: nn.Module, decay: float = 0.02) -> None:
        self.decay = decay
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        stacks, rest = defaultdict(list), []
        for p in self.parameters:
            if p.ndim > 1 and min(len(p), p[0].numel()) >= 12:
                stacks[len(p), p[0].numel()].append(p)
            else:
                rest.append(p)
        self.stacks = list(stacks.values())
        self.momenta = [torch.zeros(len(ps), *shape, device=ps[0].device) for shape, ps in stacks.items()]
        self.adam = torch.optim.Adam(rest, betas=(0.9, 0.99), fused=True)

    @torch.no_grad()
    def step(self, rate: float) -> None:
        nn.utils.clip_grad_norm_(self.parameters, 1.0, foreach=True)
        self.adam.param_groups[0]["lr"] = rate
        self.adam.step()
        for stack, momentum in zip(self.stacks, self.momenta, strict=True):
            grads = torch.stack([(torch.zeros_like(p) if p.grad is None else p.grad).flatten(1) for p in stack])
            momentum.lerp_(grads, 0.07)
            size = 0.2 * max(momentum.shape[1:]) ** 0.5  # as large as an Adam update, so that one rate serves both
            for p, update in zip(stack, orthogonalise(grads.lerp_(momentum, 0.93)), strict=True):
                p.mul_(1 - rate * self.decay).add_(update.reshape(p.shape), alpha=-rate * size)
        for p in self.parameters:
            p.grad = None

    def state_dict(self) -> dict[str, Any]:
        return {"adam": self.adam.state_dict(), "momenta": self.momenta}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.adam.load_state_dict(state["adam"])
        for momentum, saved in zip(self.momenta, state["momenta"], strict=True):
            momentum.copy_(saved)
