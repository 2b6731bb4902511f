"""The whole examination, and its two cheap parts: devices and memory."""

from collections.abc import Iterator

import psutil
import torch

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.config import EngineConfig
from worldreel.engine.errors import InputError
from worldreel.engine.kernels.choose import choose_kernels
from worldreel.engine.ledger import planner
from worldreel.engine.ledger.memory import plan_memory
from worldreel.engine.ledger.peaks import device_peaks
from worldreel.engine.ranks.joining import take_device
from worldreel.engine.ranks.startup import hardware_of
from worldreel.tools.doctor import Finding
from worldreel.tools.doctor.chunk import check_chunk
from worldreel.tools.doctor.collectives import check_collectives
from worldreel.tools.doctor.kernels import check_attention_choices, check_kernels


def examine(config: EngineConfig, spec: ModelSpec) -> Iterator[Finding]:
    try:
        device = take_device(config, 0, config.ranks)
    except InputError as error:
        advice = "Check nvidia-smi and CUDA_VISIBLE_DEVICES, and that torch is a CUDA build; or use fewer --ranks."
        yield Finding("devices", False, f"{error} (torch {torch.__version__})", advice)
        return
    cards = []
    if device.type == "cuda":
        cards = [device.index] if ":" in config.device else list(range(config.ranks))
    yield check_devices(config, cards)
    yield check_cards_memory(config, spec, cards) if cards else check_host_memory(config, spec)
    try:
        kernels = choose_kernels(config, spec, device)
    except InputError as error:
        yield Finding("kernels", False, str(error), "Change or drop that option.")
    except ImportError as error:
        yield Finding("kernels", False, str(error), "Reinstall torch's CUDA build, which brings Triton.")
    else:
        yield from check_kernels(kernels, spec, device)
        if cards:
            yield from check_attention_choices(kernels, spec, config.largest, device)
    yield check_collectives(config, spec)
    if cards:
        yield check_chunk(config, spec)


def check_devices(config: EngineConfig, cards: list[int]) -> Finding:
    if not cards:
        build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
        return Finding("devices", True, f"CPU, {psutil.cpu_count()} cores; torch {torch.__version__} with {build}")
    names = [torch.cuda.get_device_name(card) for card in cards]
    detail = f"{len(cards)} x {' and '.join(sorted(set(names)))}; torch {torch.__version__}, CUDA {torch.version.cuda}"
    if not device_peaks(names[0], config.peak_tflops):
        detail += "; its peak is unknown, so there is no MFU without --peak-tflops"
    if not all(torch.cuda.can_device_access_peer(a, b) for a in cards for b in cards if a != b):
        detail += "; the cards have no direct link, so exchanges will be slow"
    return Finding("devices", len(set(names)) == 1, detail, "Choose cards of one kind with CUDA_VISIBLE_DEVICES.")


def check_cards_memory(config: EngineConfig, spec: ModelSpec, cards: list[int]) -> Finding:
    free = min(torch.cuda.mem_get_info(card)[0] for card in cards) * len(cards) // config.ranks
    return judge_memory(config, spec, hardware_of(torch.device("cuda", cards[0]), free))


def judge_memory(config: EngineConfig, spec: ModelSpec, hardware: planner.Hardware) -> Finding:
    """A card that is too slow for real time still makes clips, so that is a note and no failure."""
    expected = planner.forecast(spec, config, hardware)
    detail = planner.memory_line(config, expected.placement, hardware.free)
    advice = planner.advice(spec, config, hardware)
    if expected.placement.fits:
        detail += f" {expected.placement.summary}"
        if expected.fps:
            detail += f" A projected {expected.slowest_fps:.1f} to {expected.fps:.1f} fps.\n{advice}".rstrip()
    return Finding("memory", expected.placement.fits, detail, advice)


def check_host_memory(config: EngineConfig, spec: ModelSpec) -> Finding:
    plan, streams = plan_memory(spec, config, config.largest, cuda=False), config.max_streams or 1
    needed = config.ranks * (plan.weights + plan.workspace + streams * plan.stream) + plan.text_encoder
    free, wanted = psutil.virtual_memory().available, f"{streams} stream{'s' * (streams > 1)} at {config.max_size}"
    detail = f"{needed / 1e9:.1f} GB for {wanted}; this machine has {free / 1e9:.1f} GB free"
    advice = "Stop what else holds memory, or use fewer --ranks or --max-streams, or a smaller --max-size or --window."
    return Finding("memory", needed <= free, detail, advice)
