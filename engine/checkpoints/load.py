"""Build modules on the meta device, then fill them tensor by tensor, so that only the final copy is ever whole."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import track
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from engine.checkpoints.spec import ModelSpec
from engine.errors import InputError
from engine.models.dit import Dit
from engine.models.vae import Vae

Weights = Iterator[tuple[str, Tensor]]


def read_shards(files: Sequence[Path]) -> Weights:
    for file in files:
        try:
            with safe_open(file, "pt") as shard:
                for name in shard.keys():  # noqa: SIM118 (not a dict)
                    yield name, shard.get_tensor(name)
        except (OSError, SafetensorError) as error:
            raise InputError(f"cannot read {file}: {error}", "model") from error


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
    files: Sequence[Path] | None,
    device: torch.device,
    dtype_of: Callable[[str], torch.dtype],
    label: str,
    show_progress: bool,
) -> None:
    expected = {name: parameter.shape for name, parameter in module.named_parameters()}
    tied = {name for name, _ in module.named_parameters(remove_duplicate=False)} - set(expected)
    weights = random_weights(module, device) if files is None else read_shards(files)
    progress = track(weights, label, len(expected), console=Console(stderr=True), disable=not show_progress)
    for name, tensor in progress:
        if name in tied:
            continue
        if name not in expected:
            raise InputError(f"the {label} checkpoint has an unexpected tensor {name}", "model")
        if tensor.shape != (shape := expected.pop(name)):
            raise InputError(f"the {label}'s {name} has shape {list(tensor.shape)}, not {list(shape)}", "model")
        # Swapped in place, so that tied parameters stay tied.
        value = nn.Parameter(tensor.to(device, dtype_of(name), copy=True), requires_grad=False)
        torch.utils.swap_tensors(module.get_parameter(name), value)
    if expected:
        raise InputError(f"the {label} checkpoint lacks {len(expected)} tensors, first {next(iter(expected))}", "model")
    module.eval()


def load_dit(spec: ModelSpec, device: torch.device, dtype: torch.dtype, show_progress: bool = False) -> Dit:
    with torch.device("meta"):
        dit = Dit(spec.dit)
    files = spec.files.dit if spec.files else None
    fill(dit, files, device, lambda name: torch.float32 if Dit.stays_fp32(name) else dtype, "DiT", show_progress)
    return dit


def load_vae(spec: ModelSpec, device: torch.device, decoder_dtype: torch.dtype, show_progress: bool = False) -> Vae:
    with torch.device("meta"):
        vae = Vae(spec.vae)
    fill(vae, spec.files.vae if spec.files else None, device, lambda _: torch.float32, "VAE", show_progress)
    vae.to(device).decoder.to(decoder_dtype)
    for parameter in vae.parameters():
        if parameter.ndim >= 4:  # channels last, like the activations
            parameter.data = parameter.data.movedim(1, -1).contiguous().movedim(-1, 1)
    return vae


def load_umt5(spec: ModelSpec, device: torch.device, dtype: torch.dtype, show_progress: bool = False) -> nn.Module:
    from transformers import UMT5Config, UMT5EncoderModel  # seconds to import, and only rank 0 needs it

    with torch.device("meta"):
        umt5 = UMT5EncoderModel(UMT5Config(**spec.umt5))
    umt5.encoder.embed_tokens.weight = umt5.shared.weight
    fill(umt5, spec.files.text_encoder if spec.files else None, device, lambda _: dtype, "text encoder", show_progress)
    return umt5
