"""Writes the trained parts as a model folder in the published layout, with its start images, and reads one back."""

import json
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from training import prompts, vae, walks, world
from training.dit import LATENT_SCALE, PRESET, SHAPE, StreamingDit
from training.streams import SIZE
from worldreel.engine.checkpoints.card import Card
from worldreel.engine.inputs.camera import default_intrinsics
from worldreel.engine.models.dit import Dit

PROMPT = "a walk through the hills"  # names no look, so a stream keeps the look of its start image
START_SEEDS = {"noon": 11, "sunset": 12, "night": 13, "snow": 14}
DIT_CLASS = "CausalLingBotWorldTransformer3DModel"
WEIGHTS = "diffusion_pytorch_model.safetensors"
CARD = Card(
    size=str(SIZE),
    prompt=PROMPT,
    prompt_words=tuple(prompts.WORDS),
    description="A tiny model of a cartoon landscape; the words noon, sunset, night and snow change its look.",
    play_chunk_frames=1,
    lens=default_intrinsics(SIZE),
    picture_lens=(world.FOCAL, world.FOCAL, world.WIDTH / 2, world.HORIZON),
    repaints=True,
    events=("at noon", "at sunset", "at night", "in the snow"),
)


def to_pixels(pictures: Tensor) -> Tensor:
    """[..., 3, H, W] in [-1, 1] to uint8 [..., H, W, 3]."""
    return (127.5 * (pictures.clamp(-1, 1) + 1)).round().byte().movedim(-3, -1)


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=2) + "\n")


def write_part(folder: Path, file: str, module: nn.Module, config: dict[str, Any]) -> None:
    write_json(folder / "config.json", config)
    # fp16 halves the package, and still keeps three more bits than the bf16 that a GPU rounds to.
    tensors = {name: weight.detach().half().contiguous() for name, weight in module.named_parameters()}
    save_file(tensors, folder / file, metadata={"format": "pt"})


def write_start_images(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for index, look in enumerate(world.LOOKS):
        with torch.random.fork_rng():
            torch.manual_seed(START_SEEDS[look])
            picture = world.render(world.random_scenes(1), walks.random_poses(1, 0), world.PALETTES[[index]])
        Image.fromarray(to_pixels(picture[0]).numpy()).save(folder / f"{index + 1}-{look}.png")


def export(dit: Dit, flat: vae.FlatVAE, out: Path) -> None:
    transformer = {
        "_class_name": DIT_CLASS,
        "patch_size": [1, 2, 2],
        "num_attention_heads": SHAPE.heads,
        "attention_head_dim": SHAPE.head_dim,
        "in_channels": SHAPE.in_channels,
        "out_channels": 16,
        "text_dim": SHAPE.text_dim,
        "freq_dim": SHAPE.freq_dim,
        "ffn_dim": SHAPE.ffn_dim,
        "num_layers": SHAPE.layers,
        "cross_attn_norm": True,
        "eps": SHAPE.eps,
        "qk_norm": "rms_norm_across_heads",
        "rope_max_seq_len": 1024,
        "sink_size": PRESET.sink,
        "num_frames_per_block": PRESET.chunk_frames,
        "sliding_window_num_frames": PRESET.window,
        "local_attn_size": -1,
    }
    write_part(out / "transformer", WEIGHTS, dit, transformer)
    autoencoder, umt5 = vae.inflate(flat, LATENT_SCALE), prompts.text_encoder()
    write_part(out / "vae", WEIGHTS, autoencoder, json.loads(autoencoder.to_json_string()))
    text_config = {"architectures": ["UMT5EncoderModel"], "model_type": "umt5", "feed_forward_proj": "gated-gelu"}
    write_part(out / "text_encoder", "model.safetensors", umt5, text_config | vars(umt5.shape))

    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    write_json(out / "tokenizer/tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **special})
    prompts.tokenizer().save(str(out / "tokenizer/tokenizer.json"))
    scheduler = {"_class_name": "UniPCMultistepScheduler", "flow_shift": PRESET.shift, "use_flow_sigmas": True}
    write_json(out / "scheduler/scheduler_config.json", scheduler | {"prediction_type": "flow_prediction"})
    index = {
        "_class_name": "LingBotWorldCausalDMDPipeline",
        "scheduler": ["diffusers", "UniPCMultistepScheduler"],
        "text_encoder": ["transformers", "UMT5EncoderModel"],
        "tokenizer": ["transformers", "PreTrainedTokenizerFast"],
        "transformer": ["diffusers", DIT_CLASS],
        "vae": ["diffusers", "AutoencoderKLWan"],
    }
    write_json(out / "model_index.json", index)
    write_json(out / "worldreel.json", CARD.model_dump(exclude_none=True))
    write_start_images(out / "images")


def read_model(folder: Path) -> tuple[StreamingDit, vae.FlatVAE]:
    """The trainable parts of a folder that `export` wrote."""
    model = StreamingDit()
    model.take_up(load_file(folder / "transformer" / WEIGHTS))
    return model, vae.deflate(load_file(folder / "vae" / WEIGHTS))
