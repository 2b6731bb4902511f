"""A diffusers autoencoder behind one interface: uint8 (B, T, H, W, 3) pixels to latents, and back."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import torch

from worldreel.engine.checkpoints import layouts, names, sizes
from worldreel.engine.checkpoints.files.reading import load_tensors
from worldreel.engine.checkpoints.find import blaming
from worldreel.engine.checkpoints.layouts import Part
from worldreel.engine.checkpoints.locate import locate
from worldreel.engine.checkpoints.recognise import recognise
from worldreel.engine.errors import InputError

CLASSES = ("AutoencoderKLWan", "AutoencoderKLFlux2", "AutoencoderKL")


def choose_device(name: str, local_rank: int = 0) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if name not in ("auto", "cuda"):
        raise InputError(f"must be auto, cpu or cuda, not {name!r}; CUDA_VISIBLE_DEVICES picks the GPUs", "device")
    if local_rank >= torch.cuda.device_count():
        raise InputError(f"needs {local_rank + 1} CUDA device(s), and found {torch.cuda.device_count()}", "device")
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def _load(source: str) -> tuple[Any, dict[str, Any]]:
    """The model and its config, from wherever `--model` or `--base-model` could take a VAE."""
    part = layouts.find_vae(locate(source, lambda place: layouts.find_vae(place).open()))
    if part.config and part.config.get("_class_name") not in CLASSES:
        kind = part.config.get("_class_name", "model without a diffusers config")
        raise InputError(f"{source} is a {kind}; supported are {', '.join(CLASSES)}")
    checkpoint = part.fetch()
    part.repository.keep()
    if not part.config and any("for images" in model for model in recognise(checkpoint).values()):
        raise InputError(f"{checkpoint.name} holds a VAE for images, which needs its diffusers folder and config.json")
    tensors = names.renamed(checkpoint, names.vae_name) if part.config else names.vae_tensors(checkpoint)
    config = part.config or sizes.vae_config(sizes.measure_vae(tensors))
    try:
        model, missing = _build(part, config, tensors)
    except InputError:
        raise
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"cannot load {source}: {error}") from error
    if missing:  # diffusers would go on with random weights
        raise InputError(f"{source} lacks {len(missing)} tensor(s), such as {min(missing)}")
    return model, config


def _build(part: Part, config: dict[str, Any], tensors: names.Tensors) -> tuple[Any, list[str]]:
    import diffusers  # takes seconds, so only after the quick refusals

    kind = getattr(diffusers, config["_class_name"])
    if kind is diffusers.AutoencoderKLWan:
        model = kind.from_config(config)
        return model, model.load_state_dict(dict(load_tensors(tensors)), strict=False).missing_keys
    # The library knows the older tensor names of these.
    variant = re.search(r"model\.(\w+)\.(safetensors|bin)$", part.files[0])
    model, report = kind.from_pretrained(
        part.paths[0].parent, variant=variant and variant[1], low_cpu_mem_usage=False, output_loading_info=True
    )
    return model, report["missing_keys"]


class Autoencoder:
    def __init__(self, source: str, device: torch.device, precision: str = "exact") -> None:
        with blaming("vae"):
            model, stored = _load(source)
        self.class_name = stored["_class_name"]
        self.source = str(Path(source).resolve()) if Path(source).exists() else source
        self.fingerprint = _fingerprint(stored, model.float())
        self.model = model.eval().requires_grad_(False).to(device)
        self.device, self.fast = device, precision == "fast"
        config = model.config
        self.is_video = self.class_name == "AutoencoderKLWan"
        if self.is_video:
            self.channels, self.stride, self.frame_step = config.z_dim, config.scale_factor_spatial, 4
        else:
            self.channels, self.frame_step = config.latent_channels, 1
            self.stride = 2 ** (len(config.block_out_channels) - 1)

    def latent_shape(self, frames: int, width: int, height: int) -> tuple[int, ...]:
        """One sample's shape. Refuses sizes whose edges or last frames the model would silently drop."""
        if width % self.stride or height % self.stride:
            raise InputError(f"this VAE needs multiples of {self.stride}, not {width}x{height}", "size")
        if (frames - 1) % self.frame_step:
            raise InputError(f"this VAE needs 1 + {self.frame_step}k frames (1, 5, 9, ...), not {frames}", "frames")
        time = (1 + (frames - 1) // self.frame_step,) if self.is_video else ()
        return (self.channels, *time, height // self.stride, width // self.stride)

    def statistics(self, shape: tuple[int, ...]) -> tuple[torch.Tensor, torch.Tensor]:
        """The mean and deviation by which this model's own pipeline normalises latents of `shape`."""
        config = self.model.config
        if self.class_name == "AutoencoderKLFlux2":
            # Its statistics are per channel and per position in a patch. Tiling them keeps the latents' shape.
            rows, columns = config.patch_size
            if shape[1] % rows or shape[2] % columns:
                raise InputError(f"to normalise, this VAE needs multiples of {self.stride * rows}", "size")
            tiles = (1, shape[1] // rows, shape[2] // columns)
            mean, std = self.model.bn.running_mean, (self.model.bn.running_var + config.batch_norm_eps).sqrt()
            return mean.view(-1, rows, columns).repeat(tiles), std.view(-1, rows, columns).repeat(tiles)
        per_channel = (-1,) + (1,) * (len(shape) - 1)
        mean = torch.tensor(config.get("latents_mean") or config.get("shift_factor") or 0.0, device=self.device)
        std = torch.tensor(config.get("latents_std") or 1.0, device=self.device) / config.get("scaling_factor", 1.0)
        return mean.view(per_channel), std.view(per_channel)

    @torch.no_grad()
    def encode(self, pixels: torch.Tensor, noise: torch.Tensor | None = None) -> torch.Tensor:
        """The posterior's mode, or with `noise` a sample of it, in fp32."""
        x = pixels.permute(0, 4, 1, 2, 3).contiguous().float() / 127.5 - 1
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.fast):
            posterior = self.model.encode(x if self.is_video else x[:, :, 0]).latent_dist
        mean = posterior.mean.float()
        return mean if noise is None else mean + posterior.std.float() * noise

    @torch.no_grad()
    def decode(self, latents: torch.Tensor) -> torch.Tensor:
        x = self.model.decode(latents).sample
        x = x if self.is_video else x[:, :, None]
        return ((x + 1) * 127.5).round().clamp(0, 255).byte().permute(0, 2, 3, 4, 1)


def _fingerprint(config: dict, model: torch.nn.Module) -> str:
    """Names the config and the weights, wherever they are kept."""
    public = {key: value for key, value in config.items() if not key.startswith("_")}
    digest = hashlib.sha256(json.dumps(public, sort_keys=True).encode())
    for name, tensor in sorted(model.state_dict().items()):
        digest.update(name.encode())
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()
