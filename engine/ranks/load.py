"""Build modules on the meta device, then fill them tensor by tensor, so that only the final copy is ever whole."""

from collections.abc import Callable, Iterator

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
from worldreel.engine.errors import InputError
from worldreel.engine.models.dit import Dit
from worldreel.engine.models.umt5 import Umt5
from worldreel.engine.models.vae import Vae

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
            yield name, 1 + 0.1 * value
        elif parameter.ndim == 1 or (name.startswith("blocks.") and ".cam_s" in name):
            yield name, value * 0.1 / parameter.shape[-1] ** 0.5
        else:
            yield name, value / parameter[0].numel() ** 0.5


def fill(
    module: nn.Module,
    tensors: Tensors | None,
    device: torch.device,
    dtype_of: Callable[[str], torch.dtype],
    label: str,
    show_progress: bool,
) -> None:
    if tensors is not None:
        check(tensors, module, label)
    weights = random_weights(module, device) if tensors is None else stored_weights(tensors)
    count = len(list(module.parameters()))
    for name, tensor in track(weights, label, count, console=Console(stderr=True), disable=not show_progress):
        value = nn.Parameter(tensor.to(device, dtype_of(name), copy=True), requires_grad=False)
        torch.utils.swap_tensors(module.get_parameter(name), value)
    module.eval()


def load_dit(spec: ModelSpec, device: torch.device, dtype: torch.dtype, show_progress: bool = False) -> Dit:
    with torch.device("meta"):
        dit = Dit(spec.dit)
    tensors = names.dit_tensors(open_together(spec.files.dit)) if spec.files else None
    fill(dit, tensors, device, lambda name: torch.float32 if Dit.stays_fp32(name) else dtype, "DiT", show_progress)
    return dit


def load_vae(spec: ModelSpec, device: torch.device, decoder_dtype: torch.dtype, show_progress: bool = False) -> Vae:
    with torch.device("meta"):
        vae = Vae(spec.vae)
    tensors = names.vae_tensors(open_together(spec.files.vae)) if spec.files else None
    fill(vae, tensors, device, lambda _: torch.float32, "VAE", show_progress)
    vae.to(device).decoder.to(decoder_dtype)
    for parameter in vae.parameters():
        if parameter.ndim >= 4:  # channels last, like the activations
            parameter.data = parameter.data.movedim(1, -1).contiguous().movedim(-1, 1)
    return vae


def load_umt5(spec: ModelSpec, device: torch.device, dtype: torch.dtype, show_progress: bool = False) -> Umt5:
    with torch.device("meta"):
        umt5 = Umt5(spec.umt5)
    tensors = names.umt5_tensors(open_together(spec.files.text_encoder)) if spec.files else None
    fill(umt5, tensors, device, lambda _: dtype, "text encoder", show_progress)
    return umt5
