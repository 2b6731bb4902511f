"""From `--model` to a `ModelSpec`. No torch here."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from worldreel.engine import presets
from worldreel.engine.checkpoints import layouts, names, published, sizes
from worldreel.engine.checkpoints.card import read_card
from worldreel.engine.checkpoints.fingerprint import fingerprint
from worldreel.engine.checkpoints.layouts import Base, Part
from worldreel.engine.checkpoints.locate import DEMO, Place, locate
from worldreel.engine.checkpoints.published import Published
from worldreel.engine.checkpoints.recognise import KEY_ADAPTER
from worldreel.engine.checkpoints.repository import Folder
from worldreel.engine.checkpoints.spec import REFERENCE_SIDE, ModelFiles, ModelSpec
from worldreel.engine.checkpoints.tiny_decoder import find_tiny_decoder, own_tiny_decoder
from worldreel.engine.checkpoints.upscaler import OWN_UPSCALER, read_upscaler_file
from worldreel.engine.config import EngineConfig
from worldreel.engine.errors import InputError
from worldreel.engine.presets import Preset
from worldreel.engine.shapes import (
    DIT_SHAPES,
    UMT5_XXL,
    WAN21_LATENTS,
    WAN22_LATENTS,
    WAN22_VAE,
    DitShape,
    Size,
    VaeShape,
    parse_size,
)

log = logging.getLogger("worldreel.models")

ABOT_PICTURES: dict[str, Any] = {"usual_sizes": (Size(1280, 704), Size(832, 480)), "fit": "crop", "lanczos": True}
GUESS = (
    "%s does not say how it is sampled, so the preset %r is a guess. A model that was not distilled to a few causal "
    "steps gives no usable video with it. Choose with --preset"
)


def find_model(config: EngineConfig, weights: bool = True) -> ModelSpec:
    """Without `weights`, only the configuration files and tensor listings of a hub model are downloaded."""
    chosen = None if config.preset is None else presets.named(config.preset)
    with blaming("upscaler"):
        upscaler = None if config.upscaler is None else read_upscaler_file(config.upscaler.expanduser().absolute())
    with blaming("model"):
        spec = random_model(config) if config.model.startswith("random:") else stored_model(config, chosen, weights)
    spec = replace(spec, upscaler=upscaler or spec.upscaler)
    config.check_heads(spec.dit.heads)
    spec.check_size(config.largest, "max_size")
    with blaming("decoder"):
        tiny = find_tiny_decoder(config.decoder, config.decoder_latents, spec.vae, spec.own_tiny_decoder, weights)
    preset = replace(chosen or spec.preset, reference_tokens=spec.dit.reference_slots * spec.reference_grid.tokens)
    return replace(spec, preset=config.over(preset), tiny_decoder=tiny, **(ABOT_PICTURES if spec.dit.keys else {}))


@contextmanager
def blaming(field: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(error.reason, error.field or field) from error.__cause__


def random_model(config: EngineConfig) -> ModelSpec:
    name = config.model.removeprefix("random:").lower().removeprefix("lingbot-")
    shape = DIT_SHAPES.get(name)
    if shape is None:
        raise InputError(f"{config.model!r} is unknown; try random:14b, random:1.3b or random:abot-5b")
    if config.base_model is not None:
        raise InputError("a random model has no use for one", "base_model")
    return ModelSpec(
        name=config.model,
        source=config.model,
        dit=shape,
        vae=WAN22_VAE if shape.keys else VaeShape(),
        umt5=replace(UMT5_XXL, vocab_size=4096, num_layers=1),
        preset=presets.named("abot" if shape.keys else "default"),
        tokenizer=DEMO / "tokenizer/tokenizer.json",
        files=None,
        fingerprint=f"random:{name}",
        description="RANDOM WEIGHTS, for timing only: the video is noise.",
        default_prompt="A walk through the hills at noon.",
        start_images=tuple(sorted(DEMO.glob("images/*.png"))),
    )


def stored_model(config: EngineConfig, chosen: Preset | None, weights: bool) -> ModelSpec:
    """Everything that can be refused from listings is refused before any weights are downloaded."""
    place, dit, named = locate_dit(config)
    repository = dit.repository
    dit_config = sizes.dit_config(dit.config)
    tensors = {} if sizes.describes_dit(dit_config) else names.dit_tensors(dit.open())
    channels = dit_config.get("in_channels") or sizes.size_of(tensors, "patch_embedding.weight", 1)
    vae_version = "2.2" if channels == WAN22_LATENTS.channels else "2.1"
    camera = channels not in (WAN21_LATENTS.channels, WAN22_LATENTS.channels)
    known = named or by_layout(dit, camera, tensors)
    base = locate_base(config.base_model, repository, known, camera, vae_version)

    if tensors:
        # A base model's own DiT is of the same family, so its heads are as wide.
        sibling = sizes.dit_config(layouts.dit_config_of(base.vae.repository))
        dit_config = sizes.measure_dit(tensors, dit_config, sibling.get("attention_head_dim", sizes.WAN_HEAD_DIM))
    shape = sizes.dit_shape(dit_config)
    vae = vae_for(base.vae, vae_version)
    text = base.umt5
    umt5 = sizes.umt5_shape(text.config) if text.config else sizes.measure_umt5(names.umt5_tensors(text.open()))
    if umt5.d_model != shape.text_dim:
        raise InputError(
            f"text_embedding.0.weight takes text of width {shape.text_dim}, "
            f"but the text encoder of {text.repository.name} gives {umt5.d_model}"
        )
    preset = chosen or default_preset(repository, dit_config, shape, known)
    card, images = read_card(repository), repository.matching("images/*.png")
    has_upscaler = weights and config.upscaler is None and repository.has(OWN_UPSCALER)

    if weights:
        config.check_heads(shape.heads)
        repository.fetch([*images, OWN_UPSCALER] if has_upscaler else images)
        text.repository.read_json(base.tokenizer)
        tensors = names.dit_tensors(dit.fetch())
        base_tensors = names.vae_tensors(base.vae.fetch(), vae_version) | names.umt5_tensors(text.fetch())
        for used in {repository, text.repository}:
            used.keep()
    # The two published generations have the same shapes and configs, so there a config settles nothing.
    if not (chosen or named) and ("num_frames_per_block" not in dit_config or shape in DIT_SHAPES.values()):
        log.warning(GUESS, config.model, known.preset if known else "default")
    return ModelSpec(
        name=place.name,
        source=config.model,
        dit=shape,
        vae=vae,
        umt5=umt5,
        preset=preset,
        tokenizer=text.repository.path(base.tokenizer),
        files=ModelFiles(dit.paths, base.vae.paths, text.paths),
        description=card.description or (known.description if known else ""),
        native_size=parse_size(card.size, "model") if card.size else None,
        default_prompt=card.prompt,
        prompt_words=card.prompt_words,
        play_chunk_frames=card.play_chunk_frames,
        lens=card.lens,
        picture_lens=card.picture_lens,
        repaints=card.repaints,
        reference_side=card.reference_size or REFERENCE_SIDE,
        own_tiny_decoder=own_tiny_decoder((repository, base.vae.repository), vae),
        upscaler=read_upscaler_file(repository.path(OWN_UPSCALER)) if has_upscaler else None,
        events=card.events,
        fingerprint=fingerprint(tensors) if weights else "",
        base_fingerprint=fingerprint(base_tensors) if weights else "",
        start_images=tuple(map(repository.path, images)),
    )


def vae_for(part: Part, version: str) -> VaeShape:
    vae = sizes.vae_shape(part.config) if part.config else sizes.measure_vae(names.vae_tensors(part.open()))
    if vae.version != version:
        raise InputError(
            f"the DiT takes the latents of the Wan {version} VAE, but {part.repository.name} has the Wan {vae.version} "
            "VAE, which belongs to another family of models"
        )
    return vae


def locate_dit(config: EngineConfig) -> tuple[Place, Part, Published | None]:
    def is_whole(place: Place) -> bool:
        layouts.find_dit(place).open()
        if config.base_model is None:
            has_base(place)
        return True

    supported(published.by_name([PurePath(config.model.partition("@")[0])]))  # without asking the hub
    place = locate(config.model, is_whole)
    known = supported(published.by_name(place.aliases))
    dit = layouts.find_dit(place)
    return place, dit, known or supported(published.by_name(map(PurePath, dit.files[:1])))


def has_base(place: Place) -> bool:
    """Whether it has the shared parts. Raises if it has only some."""
    base = layouts.find_base(place.repository)
    return bool(base and base.vae.open() and base.umt5.open())


def supported(model: Published | None) -> Published | None:
    if model and model.refusal:
        raise InputError(f"{model.description} is not supported: {model.refusal}")
    return model


def by_layout(dit: Part, camera: bool, tensors: names.Tensors) -> Published | None:
    """For a published model that was renamed. Only these have a layout or tensors of their own."""
    if KEY_ADAPTER in tensors:
        return published.ABOT
    if camera and dit.files == ["diffusion_pytorch_model.safetensors.index.json"]:
        return None if "num_frames_per_block" in dit.config else published.LINGBOT_1
    if not camera and any(tensor.name.startswith("generator_ema.") for tensor in tensors.values()):
        return published.SELF_FORCING
    return None


def locate_base(name: str | None, repository: Folder, known: Published | None, camera: bool, vae_version: str) -> Base:
    if name is None and (own := layouts.find_base(repository, vae_version)):
        return own
    default = known.base if known else published.LINGBOT_BASE if camera else published.WAN_BASE
    with blaming("base_model"):
        base = layouts.find_base(locate(default if name is None else name, has_base).repository, vae_version)
        if base is None:
            raise InputError(f"{name or default} has no VAE, text encoder or tokenizer")
        return base


def default_preset(repository: Folder, config: dict[str, Any], shape: DitShape, known: Published | None) -> Preset:
    if known and known.preset:
        return presets.named(known.preset)
    if "num_frames_per_block" not in config:
        if shape.camera:
            return presets.named("default")
        raise InputError(
            "this text-to-video checkpoint does not say how it is sampled. If it was distilled as Self-Forcing was, "
            "choose self-forcing; Wan 2.1 itself is not causal and gives no usable video",
            "preset",
        )
    shift = repository.read_json("scheduler/scheduler_config.json").get("flow_shift", 5)
    window = config.get("local_attn_size", -1)
    window = config.get("sliding_window_num_frames", 18) if window == -1 else window
    sink, frames = config.get("sink_size", 6), config["num_frames_per_block"]
    if {type(sink), type(window), type(frames)} != {int} or type(shift) not in (int, float):
        raise InputError("the config's sink, window and chunk size must be integers, and its flow_shift a number")
    if sink < 0 or min(window, frames, shift) <= 0:
        raise InputError(f"the config has sink {sink}, window {window}, chunks of {frames} and flow_shift {shift}")
    # The published config says sink 9, but the authors themselves launch with 6.
    return replace(presets.shifted(shift), chunk_frames=frames, sink=6 if sink == 9 else sink, window=window)
