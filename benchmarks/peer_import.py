"""Imports vLLM-Omni's own transformer and sampling loop from its wheel, without vLLM.

Its files run unchanged. What they import from vLLM gets a stand-in of plain torch, for any device and number type.
"""

import importlib
import logging
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

LINGBOT, ABOT = "peer", "peer-abot"  # each model is compared with a release of its own
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # on [tokens, heads, head_dim]


def fetch(release: str = LINGBOT) -> Path:
    """Unpack the wheels beside the results, where they cannot disturb the environment."""
    folder = Path(__file__).parents[1] / "runs" / release
    requirements = Path(__file__).with_name(f"{release}-requirements.txt")
    if not (folder / "vllm_omni").is_dir():
        command = ["install", "--quiet", "--no-deps", "--no-compile", "--target", str(folder), "-r", str(requirements)]
        if subprocess.run([sys.executable, "-m", "pip", *command], stdout=sys.stderr).returncode:
            sys.exit("pip could not fetch the peer's wheel; docs/performance.md says how to work offline")
    return folder


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, bias: bool = True, return_bias: bool = True, **_: Any) -> None:
        super().__init__(inputs, outputs, bias)
        self.return_bias = return_bias

    def forward(self, x: Tensor) -> Any:
        return (super().forward(x), None) if self.return_bias else super().forward(x)


class QkvLinear(Linear):
    def __init__(self, hidden_size: int, head_size: int, total_num_heads: int, bias: bool = True, **_: Any) -> None:
        super().__init__(hidden_size, 3 * head_size * total_num_heads, bias)
        self.num_heads = total_num_heads


@dataclass
class InPlaceCache:
    """For the paged cache that the peer serves with: a chunk is written in place, and no history is copied."""

    key: Tensor  # [visible tokens, heads, head_dim]
    value: Tensor
    rows: Tensor  # those of the current chunk


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """The peer's own torch formula, in fp32 like the Triton kernel that it serves with."""
    formula = sys.modules["vllm_omni.diffusion.layers.rope"].apply_rotary_emb_torch
    return formula(x.float(), cos.float(), sin.float(), interleaved).to(x.dtype)


def stand_ins(attend: Attend) -> dict[str, dict[str, Any]]:
    """By module. None is for a name that is imported but not used on this path."""

    class Attention(nn.Module):
        def __init__(self, **_: Any) -> None:
            super().__init__()

        def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return attend(q[0], k[0], v[0])[None]

    def write_and_attend(cache: InPlaceCache, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
        return attend(q, cache.key.index_copy_(0, cache.rows, k), cache.value.index_copy_(0, cache.rows, v))

    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    group = SimpleNamespace(ulysses_world_size=ranks, ulysses_rank=rank, ulysses_group=dist.group.WORLD)
    # "cuda" only selects the peer's forward_cuda methods, which run on any device with these stand-ins.
    platform = SimpleNamespace(device_type="cuda", is_cuda=lambda: True, is_rocm=lambda: False)
    return {
        "vllm.logger": {"init_logger": logging.getLogger},
        "vllm.distributed": {
            "get_tensor_model_parallel_rank": lambda: 0,
            "get_tensor_model_parallel_world_size": lambda: 1,
            "tensor_model_parallel_all_reduce": None,
        },
        "vllm.model_executor.layers.conv": {"Conv3dLayer": nn.Conv3d},
        "vllm.model_executor.layers.linear": {
            "ColumnParallelLinear": Linear,
            "RowParallelLinear": Linear,
            "QKVParallelLinear": QkvLinear,
        },
        "vllm.model_executor.model_loader.weight_utils": {"default_weight_loader": None},
        "vllm.model_executor.utils": {"set_weight_attrs": lambda *_: None},
        "vllm.vllm_flash_attn.layers.rotary": {"apply_rotary_emb": rotate},
        "vllm_omni.platforms": {"current_omni_platform": platform},
        "vllm_omni.diffusion.attention.layer": {"Attention": Attention},
        "vllm_omni.diffusion.distributed.parallel_state": {"get_sp_group": lambda: group},
        "vllm_omni.diffusion.distributed.sp_plan": {"SequenceParallelInput": dict, "SequenceParallelOutput": dict},
        "vllm_omni.diffusion.forward_context": {"set_forward_context_denoise_step_idx": lambda _: None},
        "vllm_omni.experimental.ar_diffusion.kv_cache.paged_attention": {
            "ARDiffusionPagedLayerContext": type("Unused", (), {}),
            "ARDiffusionPagedLayerInputs": InPlaceCache,
            "ar_diffusion_paged_attention": None,
            "paged_write_attn": write_and_attend,
        },
    }


def import_model(release: str, model: str, modules: list[str], attend: Attend) -> list[ModuleType]:
    """Call this once, after joining any process group."""
    folder, package = fetch(release), f"vllm_omni.diffusion.models.{model}"
    sys.path.append(str(folder))
    bare = [package, "vllm_omni.diffusion.layers", "vllm_omni.diffusion.distributed"]  # their __init__ would need vLLM
    packages = {name: {"__path__": [str(folder.joinpath(*name.split(".")))]} for name in bare}
    for name, members in (packages | stand_ins(attend)).items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(members)
    return [importlib.import_module(f"{package}.{name}") for name in modules]


def import_peer(attend: Attend) -> tuple[type, type]:
    """The classes of LingBot-World's transformer and of its sampling loop."""
    transformer, sampler = import_model(LINGBOT, "lingbot_world", ["transformer", "dmd_block"], attend)
    return transformer.CausalLingBotWorldTransformer3DModel, sampler.LingBotDMDBlockRunner


def import_abot_peer(attend: Attend) -> type:
    (transformer,) = import_model(ABOT, "abot_world", ["abot_world_transformer"], attend)
    return transformer.ABotWorldCausalTransformer3DModel
