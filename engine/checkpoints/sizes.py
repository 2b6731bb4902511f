"""A model's sizes, from its config where it has one and otherwise from its tensors' shapes."""

import re
import statistics
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from worldreel.engine.checkpoints.names import Tensors
from worldreel.engine.errors import InputError
from worldreel.engine.shapes import (
    ABOT_INPUTS,
    DIT_SHAPES,
    WAN21_LATENTS,
    WAN22_LATENTS,
    WAN22_VAE,
    DitShape,
    Umt5Shape,
    VaeShape,
)

WAN_HEAD_DIM = 128
ORIGINAL_KEYS = {"num_heads": "num_attention_heads", "in_dim": "in_channels", "out_dim": "out_channels"}
# Settings that change the maths but no tensor's shape, with the values that we implement.
FIXED = {
    "qk_norm": ("rms_norm_across_heads", True),
    "window_size": ([-1, -1],),
    "downscale_factor_control_adapter": (16,),
}
FIXED_UMT5 = {"model_type": ("umt5",), "feed_forward_proj": ("gated-gelu",), "dense_act_fn": ("gelu_new",)}


def size_of(tensors: Tensors, name: str, axis: int = 0) -> int:
    """Length of an axis, with * for any word in the name. Matches vote, so that a misshapen one gets the blame."""
    pattern = re.compile(re.escape(name).replace(r"\*", r"\w+"))
    shapes = [tensor.shape for key, tensor in tensors.items() if pattern.fullmatch(key)]
    sizes = [shape[axis] for shape in shapes if len(shape) > axis and shape[axis]]
    if not sizes:
        raise InputError(f"tensor {name} " + (f"is misshapen: {list(shapes[0])}" if shapes else "is missing"))
    return statistics.mode(sizes)


def count_layers(tensors: Tensors, prefix: str) -> int:
    """A stray tensor makes no layer, and is left to be reported as extra."""
    numbers = [int(match[1]) for name in tensors if (match := re.match(re.escape(prefix) + r"(\d+)\.", name))]
    return 1 + max((number for number in set(numbers) if 2 * numbers.count(number) > numbers.count(0)), default=0)


def dit_config(config: dict[str, Any]) -> dict[str, Any]:
    """Either layout's config under diffusers' keys."""
    config = {ORIGINAL_KEYS.get(key, key): value for key, value in config.items()}
    sizes = ("dim", "num_attention_heads", "attention_head_dim", "num_layers", "ffn_dim", "text_dim", "in_channels")
    for key in sizes:
        if key in config and not (type(config[key]) is int and config[key] > 0):
            raise InputError(f"the DiT's config has {key} = {config[key]!r}, which is not a positive integer")
    if "dim" in config and "num_attention_heads" in config:
        config.setdefault("attention_head_dim", config["dim"] // config["num_attention_heads"])
    return config


def describes_dit(config: dict[str, Any]) -> bool:
    if config.get("_class_name") == "WanTransformer3DModel":
        return False  # the same keys, but as a rule other tensors, which are better seen before a download
    if config.get("in_channels") == WAN22_LATENTS.channels:
        return False  # only its tensors tell ABot-World from Wan 2.2's own model
    return config.keys() >= {
        "num_attention_heads",
        "attention_head_dim",
        "num_layers",
        "ffn_dim",
        "text_dim",
        "in_channels",
    }


def measure_dit(tensors: Tensors, config: dict[str, Any], head_dim: int) -> dict[str, Any]:
    """Complete a config. No tensor shows how the width divides into heads, so `head_dim` is the fallback for that."""
    width = size_of(tensors, "blocks.*.self_attn.*.weight")
    heads = config.get("num_attention_heads") or width // config.get("attention_head_dim", head_dim)
    if not heads or width % heads or (width % head_dim and not config):
        raise InputError(f"the DiT's width of {width} does not divide into heads; give num_heads in a config.json")
    # A published width implies its depth, so that a lost last block is reported.
    layers = next((shape.layers for shape in DIT_SHAPES.values() if shape.dim == width), None)
    return {
        "num_attention_heads": heads,
        "attention_head_dim": width // heads,
        "num_layers": layers or count_layers(tensors, "blocks."),
        "ffn_dim": size_of(tensors, "blocks.*.ffn.0.*"),
        "text_dim": size_of(tensors, "text_embedding.0.weight", 1),
        "in_channels": size_of(tensors, "patch_embedding.weight", 1),
    } | config


def check_fixed(config: dict[str, Any], fixed: Mapping[str, tuple], part: str) -> None:
    for key, allowed in fixed.items():
        if config.get(key, allowed[0]) not in allowed:
            raise InputError(f"the {part}'s config has {key} = {config[key]!r}; only {allowed[0]!r} is supported")


def dit_shape(config: dict[str, Any]) -> DitShape:
    check_fixed(config, FIXED, "DiT")
    if (channels := config["in_channels"]) not in (WAN21_LATENTS.channels, 36, WAN22_LATENTS.channels):
        raise InputError(
            f"patch_embedding.weight takes {channels} channels; supported are 36, and 16 for text alone, "
            "and 48 for ABot-World"
        )
    shape = DitShape(
        heads=config["num_attention_heads"],
        head_dim=config["attention_head_dim"],
        layers=config["num_layers"],
        camera=channels > WAN21_LATENTS.channels,
        **{key: config[key] for key in ("ffn_dim", "text_dim", "freq_dim", "in_channels", "eps") if key in config},
    )
    return replace(shape, **ABOT_INPUTS) if channels == WAN22_LATENTS.channels else shape


def vae_shape(config: dict[str, Any]) -> VaeShape:
    try:
        decoder_base = config.get("decoder_base_dim") or config["base_dim"]
        return VaeShape(
            encoder_widths=tuple(config["base_dim"] * mult for mult in config["dim_mult"]),
            decoder_widths=tuple(decoder_base * mult for mult in reversed(config["dim_mult"])),
            encoder_stem=config["base_dim"],
            res_blocks=config["num_res_blocks"],
            mean=tuple(config["latents_mean"]),
            std=tuple(config["latents_std"]),
            version="2.2" if config.get("is_residual") else "2.1",
        )
    except (KeyError, TypeError) as error:
        raise InputError(f"the VAE's config is not that of an AutoencoderKLWan ({error!r})") from error


def vae_config(shape: VaeShape) -> dict[str, Any]:
    """diffusers' config, for the authors' own file, which comes without one."""
    multiples = [width // shape.encoder_stem for width in shape.encoder_widths]
    config = {
        "_class_name": "AutoencoderKLWan",
        "base_dim": shape.encoder_stem,
        "decoder_base_dim": shape.decoder_widths[-1] // multiples[0],
        "dim_mult": multiples,
        "latents_mean": list(shape.mean),
        "latents_std": list(shape.std),
    }
    if shape.version == "2.1":  # the rest are its defaults, and stored latents know their VAE by a hash of this
        return config
    return config | {
        "is_residual": True,
        "z_dim": shape.latents.channels,
        "scale_factor_spatial": shape.latents.stride,
        "patch_size": shape.fold,
        "in_channels": shape.pixel_channels,
        "out_channels": shape.pixel_channels,
    }


def measure_vae(tensors: Tensors) -> VaeShape:
    nested = any(name.startswith("encoder.down_blocks.0.resnets.") for name in tensors)  # Wan 2.1's is one flat list
    stages = [f"{stage}.resnets.*" if nested else 3 * stage for stage in range(4)]
    return replace(
        WAN22_VAE if nested else VaeShape(),
        encoder_widths=tuple(size_of(tensors, f"encoder.down_blocks.{stage}.conv2.*") for stage in stages),
        decoder_widths=tuple(size_of(tensors, f"decoder.up_blocks.{stage}.resnets.*.conv2.*") for stage in range(4)),
        encoder_stem=size_of(tensors, "encoder.conv_in.weight"),
    )


def umt5_shape(config: dict[str, Any]) -> Umt5Shape:
    check_fixed(config, FIXED_UMT5, "text encoder")
    try:
        return Umt5Shape(**{field.name: config[field.name] for field in fields(Umt5Shape) if field.name in config})
    except TypeError as error:
        raise InputError(f"the text encoder's config is not that of a UMT5 ({error})") from error


def measure_umt5(tensors: Tensors) -> Umt5Shape:
    attention = "encoder.block.*.layer.0.SelfAttention."
    heads = size_of(tensors, attention + "relative_attention_bias.weight", 1)
    return Umt5Shape(
        vocab_size=size_of(tensors, "shared.weight"),
        d_model=size_of(tensors, "encoder.block.*.layer.*.layer_norm.weight"),
        d_kv=size_of(tensors, attention + "*.weight") // heads,
        d_ff=size_of(tensors, "encoder.block.*.layer.1.DenseReluDense.wi_*.weight"),
        num_layers=count_layers(tensors, "encoder.block."),
        num_heads=heads,
    )
