"""From the options and a device to the kernels."""

from dataclasses import replace

import torch

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.config import EngineConfig
from worldreel.engine.kernels import Kernels
from worldreel.engine.kernels.attention import Gather, Problem, fastest_attention, times_file
from worldreel.engine.kernels.cpu import cpu_kernels, has_bf16
from worldreel.engine.kernels.cuda import allowed_attention, cache_dtype, cuda_kernels


def choose_kernels(
    config: EngineConfig, spec: ModelSpec, device: torch.device, gather: Gather = lambda x: x[None]
) -> Kernels:
    """Every rank of a group must call this, with the group's `gather`. They all get the same."""
    if device.type == "cpu":
        return cpu_kernels(config, has_bf16())
    capability = torch.cuda.get_device_capability(device)
    candidates = allowed_attention(config, capability)
    problem = Problem.steady(spec, config.largest, config.ranks, cache_dtype(config), device)
    problem = problem._replace(in_graph=not config.eager)
    file = times_file(config.home / "cache", torch.cuda.get_device_name(device), candidates, problem)
    name, reason = fastest_attention(candidates, problem, file, gather)
    torch.cuda.empty_cache()
    kernels = cuda_kernels(config, capability, name)
    return replace(kernels, summary=f"{reason} {kernels.summary}".strip())
