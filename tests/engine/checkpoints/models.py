"""The golden checkpoint, rewritten into the layouts in which models are published."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.config import EngineConfig

GOLDEN = Path(__file__).parents[2] / "golden"
CHECKPOINT = GOLDEN / "checkpoint"
INDEX = "diffusion_pytorch_model.safetensors.index.json"
ORIGINAL_CONFIG = {"_class_name": "WanModel", "dim": 128, "num_heads": 4, "num_layers": 2, "ffn_dim": 256, "in_dim": 36}
VAE, UMT5 = "Wan2.1_VAE.pth", "models_t5_umt5-xxl-enc-bf16.pth"


def manifest(name):
    return json.loads((GOLDEN / "manifests" / f"{name}.json").read_text())


def golden(part):
    shards = (CHECKPOINT / part).glob("*.safetensors")
    return {name: tensor for shard in shards for name, tensor in load_file(shard).items()}


def write_shards(folder, stem, tensors, config=None):
    folder.mkdir(parents=True, exist_ok=True)
    shard_of = {name: f"{stem}-0000{1 + number % 2}-of-00002.safetensors" for number, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save_file({name: tensor for name, tensor in tensors.items() if shard_of[name] == shard}, folder / shard)
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_original(folder):
    write_shards(folder / "transformers", "diffusion_pytorch_model", golden("transformer"), ORIGINAL_CONFIG)
    for part, file in {"vae": VAE, "text_encoder": UMT5}.items():
        tensors = golden(part)
        ours = {name: entry["diffusers"] for name, entry in manifest(f"{part}_original").items()}
        torch.save({name: tensors[ours[name]].bfloat16() for name in ours if ours[name] in tensors}, folder / file)
    shutil.copytree(CHECKPOINT / "tokenizer", folder / "google/umt5-xxl")
    return folder


def text_to_video_dit():
    tensors = {
        name: tensor for name, tensor in golden("transformer").items() if "cam" not in name and "c2ws" not in name
    }
    return tensors | {"patch_embedding.weight": tensors["patch_embedding.weight"][:, :16].contiguous()}


def write_self_forcing(file):
    """Beside the wanted entry are two other DiTs, with other weights."""
    file.parent.mkdir(parents=True, exist_ok=True)
    ema = {f"model._fsdp_wrapped_module.{name}": tensor for name, tensor in text_to_video_dit().items()}
    ema = {name.replace(".ffn.", "._fsdp_wrapped_module.ffn."): tensor for name, tensor in ema.items()}
    others = {entry: {name: -tensor for name, tensor in ema.items()} for entry in ("critic", "generator")}
    torch.save(others | {"generator_ema": ema}, file)
    return file


def find(model, weights=True, **options):
    options = {key: str(value) if isinstance(value, Path) else value for key, value in options.items()}
    return find_model(EngineConfig(model=str(model), **options), weights)
