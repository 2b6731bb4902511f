"""What a rank does before it is ready: take a device, join the group, load the model and warm up."""

import os
import platform
import sys
import time
from collections.abc import Callable

import psutil
import torch

from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.config import EngineConfig
from worldreel.engine.device.graphs import cuda_recorder
from worldreel.engine.device.group import Group
from worldreel.engine.errors import InputError
from worldreel.engine.kernels import Kernels
from worldreel.engine.kernels.choose import choose_kernels
from worldreel.engine.ledger.memory import MemoryPlan, plan_memory
from worldreel.engine.link.messages import Load, Ready
from worldreel.engine.ranks.joining import join_group, take_device
from worldreel.engine.ranks.load import load_dit, load_umt5, load_vae
from worldreel.engine.ranks.runtime import Runtime
from worldreel.engine.ranks.warmup import warm_up

MOST_DEFAULT_SLOTS = 4  # streams share the ranks' time, so more slots mostly mean slower streams


def count_slots(config: EngineConfig, plan: MemoryPlan, device: torch.device, free: int) -> int:
    fitting = (free - plan.weights - plan.workspace) // plan.stream
    slots = config.max_streams or max(1, min(fitting, MOST_DEFAULT_SLOTS))
    if plan.loading > free:
        raise InputError(f"needs {plan.loading / 1e9:.1f} GB for each rank, and {free / 1e9:.1f} GB is free", "model")
    if device.type == "cuda" and slots > fitting:  # on a CPU, only the pages that a stream touches count
        needed = plan.weights + plan.workspace + slots * plan.stream
        raise InputError(
            f"{slots} streams at {config.max_size} need about {needed / 1e9:.1f} GB on each card, and {free / 1e9:.1f} "
            "GB is free; use more ranks, fewer streams or a smaller --max-size",
            "max_streams",
        )
    return slots


def load_runtime(
    config: EngineConfig,
    spec: ModelSpec,
    device: torch.device,
    group: Group,
    kernels: Kernels,
    text_device: torch.device | None = None,
    tick: Callable[[], None] = lambda: None,
) -> Runtime:
    leader = group.rank == 0
    dit = load_dit(spec, device, kernels.dtype, leader, kernels.fp8_linear)
    vae = load_vae(spec, device, kernels.decoder_dtype, leader)
    umt5 = load_umt5(spec, text_device or device, kernels.dtype, leader) if leader else None
    return Runtime(spec, dit, vae, umt5, group, kernels, config.split_vae, tick)


def start_runtime(load: Load, tick: Callable[[], None]) -> tuple[Runtime, Ready]:
    config, started = load.config, time.perf_counter()
    for variable, folder in {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_CACHE_DIR": "triton"}.items():
        os.environ.setdefault(variable, str(config.home / "cache" / folder))  # a second start compiles nothing
    local_ranks = int(os.environ["LOCAL_WORLD_SIZE"])
    device = take_device(config, int(os.environ["LOCAL_RANK"]), local_ranks)
    cuda = device.type == "cuda"
    spec = load.spec or find_model(config)
    group = join_group(load, device)
    kernels = choose_kernels(config, spec, device, group.gather)
    if group.rank == 0 and kernels.summary:
        print(kernels.summary, file=sys.stderr)

    free = torch.cuda.mem_get_info(device)[0] if cuda else psutil.virtual_memory().available
    free //= 1 if cuda and ":" not in config.device else local_ranks
    free = int(group.gather(torch.tensor([free], device=device)).min())
    plan = plan_memory(spec, config, config.largest, cuda)
    slots = count_slots(config, plan, device, free)
    spare = free - plan.weights - 2 * plan.workspace - slots * plan.stream
    text_device = device if spare > plan.text_encoder else torch.device("cpu")
    runtime = load_runtime(config, spec, device, group, kernels, text_device, tick)

    loaded = time.perf_counter()
    if cuda:
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):  # tuning later would stall a stream
            warm_up(runtime, config.largest, slots, cuda_recorder() if kernels.graphs else None)
        torch.cuda.empty_cache()
    return runtime, Ready(
        device="cuda" if cuda else "cpu",
        device_name=torch.cuda.get_device_name(device) if cuda else f"CPU ({platform.machine()})",
        attention=kernels.attention_name,
        slots=slots,
        load_s=loaded - started,
        warm_up_s=time.perf_counter() - loaded,
        torch_version=torch.__version__,
    )
