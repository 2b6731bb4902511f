"""Build modules on the meta device, allocate them in their final types, and then fill them tensor by tensor.

Nothing that lasts is allocated between temporaries, which on a GPU would strand the memory around it.
"""

import re
from collections.abc import Callable, Iterable, Iterator

import torch
from rich.console import Console
from rich.progress import track
from safetensors import safe_open
from torch import Tensor, nn

from worldreel.engine.checkpoints import names
from worldreel.engine.checkpoints.files.checkpoint import open_together
from worldreel.engine.checkpoints.files.reading import load_tensors
from worldreel.engine.checkpoints.names import Tensors
from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.checkpoints.tiny_decoder import tiny_tensors
from worldreel.engine.checkpoints.upscaler import UpscalerFile, upscaler_tensors
from worldreel.engine.errors import InputError
from worldreel.engine.kernels.fp8 import FP8, Fp8Linear, quantise_block
from worldreel.engine.models.dit import Dit
from worldreel.engine.models.tiny_decoder import TinyDecoder
from worldreel.engine.models.umt5 import Umt5
from worldreel.engine.models.upscaler import Upscaler
from worldreel.engine.models.vae import PictureEncoder, Vae
from worldreel.engine.shapes import KEY_PLACES, KEY_SETS

Weights = Iterator[tuple[str, Tensor]]


def check(tensors: Tensors, module: nn.Module, label: str) -> None:
    """Compare names and shapes before anything is read."""
    expected = {name: parameter.shape for name, parameter in module.named_parameters()}
    misshapen, extra = [], []
    for name, tensor in tensors.items():
        if name not in expected:
            extra.append(f"{tensor.name} is extra")
        elif tensor.shape != expected[name]:
            misshapen.append(f"{tensor.name} has shape {list(tensor.shape)}, not {list(expected[name])}")
        elif "float" not in tensor.dtype:
            misshapen.append(f"{tensor.name} is {tensor.dtype}, not floating point")
    missing = [f"{name} is missing" for name in expected if name not in tensors]
    if problems := missing + extra + misshapen:
        shown = missing[:3] + extra[:3] + misshapen[:3]
        more = f"; and {len(problems) - len(shown)} more" if problems != shown else ""
        raise InputError(f"the {label}'s weights do not fit: tensor {'; '.join(shown)}{more}", "model")


def stored_weights(tensors: Tensors) -> Weights:
    """Safetensors files are mapped, which saves a copy. The records of other files are read and checksummed."""
    mapped = {name: tensor for name, tensor in tensors.items() if tensor.storage.record is None}
    for source in dict.fromkeys(tensor.storage.source for tensor in mapped.values()):
        with safe_open(source.name, "pt") as shard:
            for name, tensor in mapped.items():
                if tensor.storage.source is source:
                    yield name, shard.get_tensor(tensor.name)
    yield from load_tensors({name: tensor for name, tensor in tensors.items() if name not in mapped})


def random_weights(module: nn.Module, device: torch.device) -> Weights:
    """Scaled to keep activations near 1: a GPU runs faster on zeros or NaN, which would flatter the timing."""
    generator = torch.Generator(device).manual_seed(0)
    for name, parameter in list(module.named_parameters()):
        value = torch.randn(parameter.shape, generator=generator, device=device)
        if "norm" in name and not name.endswith("bias"):
            yield name, value.mul_(0.1).add_(1)
        elif parameter.ndim == 1 or (name.startswith("blocks.") and ".cam_s" in name):
            yield name, value.mul_(0.1).div_(parameter.shape[-1] ** 0.5)
        else:
            yield name, value.div_(parameter[0].numel() ** 0.5)


def read_weights(
    published: nn.Module, tensors: Tensors | None, device: torch.device, label: str, show_progress: bool
) -> Iterable[tuple[str, Tensor]]:
    if tensors is not None:
        check(tensors, published, label)
    weights = random_weights(published, device) if tensors is None else stored_weights(tensors)
    count = len(list(published.parameters()))
    return track(weights, label, count, console=Console(stderr=True), disable=not show_progress)


def allocate(
    module: nn.Module,
    device: torch.device,
    dtype_of: Callable[[str], torch.dtype],
    on_host: Callable[[str], bool] = lambda _: False,
) -> None:
    for name, parameter in list(module.named_parameters()):
        dtype = FP8 if parameter.dtype == FP8 else dtype_of(name)
        if on_host(name):  # pinned, so that a copy to the card does not wait
            value = torch.empty(parameter.shape, dtype=dtype, pin_memory=device.type == "cuda")
        else:
            value = torch.empty(parameter.shape, dtype=dtype, device=device)
        path, _, leaf = name.rpartition(".")
        setattr(module.get_submodule(path), leaf, nn.Parameter(value, requires_grad=False))
    module.eval()


def write(module: nn.Module, name: str, value: Tensor) -> None:
    """Put a published tensor where the module keeps it."""
    rows = slice(None)
    if match := re.fullmatch(r"(.*\.self_attn)\.([qkv])\.(\w+)", name):
        name, part = f"{match[1]}.qkv.{match[3]}", "qkv".index(match[2])
        rows = slice(part * len(value), (part + 1) * len(value))
    path, _, leaf = name.rpartition(".")
    layer = module.get_submodule(path)
    if isinstance(layer, Fp8Linear) and leaf == "weight":
        layer.fill(value, rows)
    else:
        layer.get_parameter(leaf)[rows].copy_(value)


def write_all(module: nn.Module, weights: Iterable[tuple[str, Tensor]]) -> None:
    for name, value in weights:
        write(module, name, value)
    torch.cuda.empty_cache()


def fill(
    module: nn.Module,
    tensors: Tensors | None,
    device: torch.device,
    dtype_of: Callable[[str], torch.dtype],
    label: str,
    show_progress: bool,
) -> None:
    weights = read_weights(module, tensors, device, label, show_progress)
    allocate(module, device, dtype_of)
    write_all(module, weights)


def load_dit(
    spec: ModelSpec,
    device: torch.device,
    dtype: torch.dtype,
    show_progress: bool = False,
    fp8: bool = False,
    rare_on_host: bool = False,
) -> Dit:
    """With `rare_on_host`, the layers that run once for each prompt or schedule visit the card only to run."""
    with torch.device("meta"):
        published, dit = Dit(spec.dit), Dit(spec.dit)
    for block in dit.blocks:
        block.self_attn.fuse()
        if fp8:
            quantise_block(block)
    if spec.dit.keys:
        dit.key_table = nn.Parameter(torch.empty(KEY_SETS, KEY_PLACES**2, spec.dit.dim, device="meta"))
    tensors = names.dit_tensors(open_together(spec.files.dit)) if spec.files else None
    weights = read_weights(published, tensors, device, "DiT", show_progress)
    allocate(
        dit,
        device,
        lambda name: torch.float32 if Dit.stays_fp32(name) or name.endswith(".scale") else dtype,
        lambda name: rare_on_host and Dit.runs_rarely(name),
    )
    write_all(dit, weights)
    if spec.dit.keys:
        dit.key_table.copy_(dit.act_control_adapter.tabulate())
        del dit.act_control_adapter
        torch.cuda.empty_cache()
    return dit


def load_vae(spec: ModelSpec, device: torch.device, decoder_dtype: torch.dtype, show_progress: bool = False) -> Vae:
    with torch.device("meta"):
        vae = Vae(spec.vae)
    tensors = names.vae_tensors(open_together(spec.files.vae)) if spec.files else None
    fill(vae, tensors, device, lambda _: torch.float32, "VAE", show_progress)
    if tiny := spec.tiny_decoder:
        vae.decoder = decoder = TinyDecoder(tiny, spec.vae)
        decoder.fill(stored_weights(tiny_tensors(tiny.path)) if tiny.path else random_weights(decoder, device))
    if isinstance(vae.encoder, PictureEncoder):
        vae.encoder.drop_time()
    vae.to(device).decoder.to(decoder_dtype)
    for parameter in vae.parameters():
        if parameter.ndim >= 4:  # channels last, like the activations
            parameter.data = parameter.data.movedim(1, -1).contiguous().movedim(-1, 1)
    return vae


def load_upscaler(file: UpscalerFile, device: torch.device, dtype: torch.dtype) -> Upscaler:
    with torch.device("meta"):
        upscaler = Upscaler(file.width, file.depth, file.scale)
    tensors = upscaler_tensors(file.path) if file.path else None
    fill(upscaler, tensors, device, lambda _: dtype, "upscaler", show_progress=False)
    return upscaler.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def load_umt5(spec: ModelSpec, device: torch.device, dtype: torch.dtype, show_progress: bool = False) -> Umt5:
    with torch.device("meta"):
        umt5 = Umt5(spec.umt5)
    tensors = names.umt5_tensors(open_together(spec.files.text_encoder)) if spec.files else None
    fill(umt5, tensors, device, lambda _: dtype, "text encoder", show_progress)
    return umt5
