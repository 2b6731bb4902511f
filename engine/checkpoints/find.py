"""From `--model` to a `ModelSpec`. No torch here."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from engine import presets
from engine.checkpoints.spec import ModelFiles, ModelSpec
from engine.config import EngineConfig
from engine.errors import InputError
from engine.shapes import DIT_SHAPES, DitShape, VaeShape, parse_size

DEMO = Path(__file__).parents[1] / "demo"
UMT5_XXL = {"vocab_size": 256384, "d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_layers": 24, "num_heads": 64}


def find_model(config: EngineConfig, weights: bool = True) -> ModelSpec:
    """Without `weights`, only the configuration files of a hub model are downloaded."""
    if config.base_model is not None or config.preset is not None:
        raise InputError("not supported for this model", "base_model" if config.base_model else "preset")
    if config.model.startswith("random:"):
        spec = random_model(config.model)
    else:
        spec = diffusers_model(config.model, locate(config.model, weights))
    config.check_heads(spec.dit.heads)
    preset = presets.override(spec.preset, config.sink, config.window, config.chunk_frames, config.shift)
    return replace(spec, preset=preset)


def random_model(name: str) -> ModelSpec:
    shape = DIT_SHAPES.get(name.removeprefix("random:").lower())
    if shape is None:
        raise InputError(f"{name!r} is unknown; try random:14b or random:1.3b", "model")
    return ModelSpec(
        name=name,
        dit=shape,
        vae=VaeShape(),
        umt5=UMT5_XXL | {"vocab_size": 4096, "num_layers": 1},
        preset=presets.shifted(5),
        tokenizer=DEMO / "tokenizer/tokenizer.json",
        files=None,
        description="RANDOM WEIGHTS, for timing only: the video is noise.",
        default_prompt="A walk through the hills at noon.",
        start_images=start_images(DEMO),
    )


def locate(name: str, weights: bool) -> Path:
    if name == "demo":
        return DEMO
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder.absolute()
    if name.count("/") != 1 or name.startswith((".", "/", "~")):
        raise InputError(f"{name!r} is not a folder, a hub id (owner/name), demo or random:*", "model")
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "images/*.png", *(["*.safetensors"] if weights else [])]
    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise InputError(
            f"{name!r} is not a folder, and could not be fetched from the hub: {error}", "model"
        ) from error


def read_json(file: Path) -> dict[str, Any]:
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {file}: {error}", "model") from error


def start_images(folder: Path) -> tuple[Path, ...]:
    return tuple(sorted(folder.glob("images/*.png")))


def shards(folder: Path) -> tuple[Path, ...]:
    for index in folder.glob("*.safetensors.index.json"):
        return tuple(folder / name for name in sorted(set(read_json(index)["weight_map"].values())))
    return tuple(sorted(folder.glob("*.safetensors")))


def diffusers_model(name: str, folder: Path) -> ModelSpec:
    dit, vae = read_json(folder / "transformer/config.json"), read_json(folder / "vae/config.json")
    card = read_json(folder / "worldreel.json") if (folder / "worldreel.json").exists() else {}
    decoder_base = vae.get("decoder_base_dim") or vae["base_dim"]
    return ModelSpec(
        name=name,
        dit=DitShape(
            heads=dit["num_attention_heads"],
            head_dim=dit["attention_head_dim"],
            layers=dit["num_layers"],
            **{key: dit[key] for key in ("ffn_dim", "text_dim", "freq_dim", "in_channels", "eps")},
        ),
        vae=VaeShape(
            encoder_widths=tuple(vae["base_dim"] * mult for mult in vae["dim_mult"]),
            decoder_widths=tuple(decoder_base * mult for mult in reversed(vae["dim_mult"])),
            encoder_stem=vae["base_dim"],
            res_blocks=vae["num_res_blocks"],
            mean=tuple(vae["latents_mean"]),
            std=tuple(vae["latents_std"]),
        ),
        umt5=read_json(folder / "text_encoder/config.json"),
        # The published config says sink 9, but the authors themselves launch with 6.
        preset=presets.shifted(read_json(folder / "scheduler/scheduler_config.json")["flow_shift"]),
        tokenizer=folder / "tokenizer/tokenizer.json",
        files=ModelFiles(*(shards(folder / part) for part in ("transformer", "vae", "text_encoder"))),
        description=card.get("description", ""),
        native_size=parse_size(card["size"]) if "size" in card else None,
        default_prompt=card.get("prompt"),
        start_images=start_images(folder),
    )
