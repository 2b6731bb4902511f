"""What a rank does before it is ready: join the group, plan its memory, load the model and warm up."""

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
from worldreel.engine.cores import usable_cores
from worldreel.engine.device.graphs import cuda_recorder
from worldreel.engine.device.group import Group
from worldreel.engine.errors import InputError
from worldreel.engine.inputs.photo_sizes import sizes_to_warm
from worldreel.engine.kernels import Kernels
from worldreel.engine.kernels.choose import choose_kernels
from worldreel.engine.kernels.packed import pack_block
from worldreel.engine.ledger import planner
from worldreel.engine.ledger.memory import FP8_CAPABILITY, MOST_DEFAULT_SLOTS, Placement, place, plan_memory
from worldreel.engine.ledger.peaks import card_of
from worldreel.engine.link.messages import Load, Ready
from worldreel.engine.ranks.joining import join_group, limit_threads, take_device
from worldreel.engine.ranks.load import load_dit, load_umt5, load_upscaler, load_vae
from worldreel.engine.ranks.runtime import Runtime
from worldreel.engine.ranks.warmup import tuning_convolutions, warm_up

SMALL_DIM = 512  # a narrower DiT, such as the demo's, spends only microseconds in each operator


def hardware_of(device: torch.device, free: int) -> planner.Hardware:
    return planner.Hardware(torch.cuda.get_device_capability(device), free, card_of(torch.cuda.get_device_name(device)))


def least(group: Group, device: torch.device, value: int) -> int:
    return int(group.gather(torch.tensor([value], device=device)).min())


def place_on_card(config: EngineConfig, spec: ModelSpec, hardware: planner.Hardware) -> Placement:
    placement = place(spec, config, hardware.capability, hardware.free)
    if not placement.fits:
        reason = f"{planner.memory_line(config, placement, hardware.free)}\n{planner.advice(spec, config, hardware)}"
        raise InputError(reason.rstrip(), "max_streams" if placement.most_slots else "model")
    return placement


def count_cpu_slots(config: EngineConfig, spec: ModelSpec, free: int) -> int:
    """Only the pages that a stream touches count, so streams are never refused."""
    plan = plan_memory(spec, config, config.largest, cuda=False)
    if plan.loading > free:
        raise InputError(f"needs {plan.loading / 1e9:.1f} GB for each rank, and {free / 1e9:.1f} GB is free", "model")
    return config.max_streams or max(1, min((free - plan.weights - plan.workspace) // plan.stream, MOST_DEFAULT_SLOTS))


def load_runtime(
    config: EngineConfig,
    spec: ModelSpec,
    device: torch.device,
    group: Group,
    kernels: Kernels,
    placement: Placement | None = None,
    tick: Callable[[], None] = lambda: None,
) -> Runtime:
    """Without a `placement`, everything is on the device."""
    leader = group.rank == 0
    text_device = device if placement is None or placement.text_on_card else torch.device("cpu")
    rare_on_host = placement is not None and not placement.prompt_layers_on_card
    dit = load_dit(spec, device, kernels.dtype, leader, kernels.fp8_linear, rare_on_host)
    if kernels.pack_linear:
        for block in dit.blocks:
            pack_block(block, kernels.pack_linear)
    vae = load_vae(spec, device, kernels.decoder_dtype, leader)
    upscaler = load_upscaler(spec.upscaler, device, kernels.decoder_dtype) if spec.upscaler else None
    umt5 = load_umt5(spec, text_device, kernels.dtype, leader) if leader else None
    return Runtime(spec, dit, vae, umt5, group, kernels, config.split_vae, tick, upscaler)


def find_same_model(load: Load) -> ModelSpec:
    """For a rank on another machine, whose copy may be stale."""
    spec = find_model(load.config)
    if spec.fingerprint != load.fingerprint:
        rank = f"rank {os.environ['RANK']} on {platform.node()}"
        raise InputError(f"{rank} has the weights {spec.fingerprint}, and the front end {load.fingerprint}", "model")
    return spec


def start_runtime(load: Load, tick: Callable[[], None]) -> tuple[Runtime, Ready]:
    config, started = load.config, time.perf_counter()
    for variable, folder in {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_CACHE_DIR": "triton"}.items():
        os.environ.setdefault(variable, str(config.home / "cache" / folder))  # a second start compiles nothing
    local_ranks = int(os.environ["LOCAL_WORLD_SIZE"])
    device = take_device(config, int(os.environ["LOCAL_RANK"]), local_ranks)
    cuda = device.type == "cuda"
    spec = load.spec or find_same_model(load)
    if spec.dit.dim < SMALL_DIM:
        # Threads meet after every operator, so one that shares its core with the front end would hold up the rest.
        limit_threads((usable_cores() - 1) // local_ranks)
    group = join_group(load, device)
    kernels = choose_kernels(config, spec, device, group.gather)

    free = torch.cuda.mem_get_info(device)[0] if cuda else psutil.virtual_memory().available
    free = least(group, device, free if cuda and ":" not in config.device else free // local_ranks)
    placement = place_on_card(config, spec, hardware_of(device, free)) if cuda else None
    slots = placement.slots if placement else count_cpu_slots(config, spec, free)

    def say(text: str) -> None:
        if group.rank == 0 and text:
            print(text, file=sys.stderr)

    say(f"{kernels.summary} {placement.summary if placement else ''}".strip())
    runtime = load_runtime(config, spec, device, group, kernels, placement, tick)

    loaded = time.perf_counter()
    if placement:
        runtime.camera.capacity = placement.camera_moves
        sizes, recorder = sizes_to_warm(spec, config.largest), cuda_recorder() if placement.graph_sizes else None
        with tuning_convolutions():
            warm_up(runtime, config.largest, slots, recorder, sizes, sizes[: placement.graph_sizes], say)
        torch.cuda.empty_cache()
    return runtime, Ready(
        device="cuda" if cuda else "cpu",
        device_name=torch.cuda.get_device_name(device) if cuda else f"CPU ({platform.machine()})",
        attention=kernels.attention_name,
        slots=slots,
        load_s=loaded - started,
        warm_up_s=time.perf_counter() - loaded,
        torch_version=torch.__version__,
        has_fp8=cuda and torch.cuda.get_device_capability(device) >= FP8_CAPABILITY,
    )
