"""What an engine makes its frames with, so that a result can name it and a batch can tell when it has changed."""

from dataclasses import dataclass
from importlib import metadata
from typing import Any, Self

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.config import EngineConfig


@dataclass(frozen=True)
class Decoder:
    name: str  # "full" for the VAE's own, or else a tiny decoder's file name
    latents: str | None = None  # how a tiny decoder's input is scaled
    fingerprint: str | None = None  # of a tiny decoder's file


@dataclass(frozen=True)
class Provenance:
    """Each engine option that changes the frames by more than rounding belongs here."""

    model: str
    fingerprint: str  # of the DiT's weights
    base_fingerprint: str  # of the VAE's and the text encoder's
    preset: dict[str, Any]  # for requests that give none of their own
    precision: str
    fp8_attention: bool
    sage_attention: bool
    fp16_decoder: bool
    decoder: Decoder
    upscaler: str | None  # a hash of its file. It changes only the frames of requests that upscale
    worldreel_version: str

    @classmethod
    def of(cls, config: EngineConfig, spec: ModelSpec) -> Self:
        decoder, tiny = Decoder("full"), spec.tiny_decoder
        if tiny is not None:
            decoder = Decoder(tiny.path.name if tiny.path else "random", tiny.latents, tiny.fingerprint)
        return cls(
            model=spec.name,
            fingerprint=spec.fingerprint,
            base_fingerprint=spec.base_fingerprint,
            preset=spec.preset.as_dict(),
            precision=config.precision,
            fp8_attention=config.fp8_attention,
            sage_attention=config.attention == "sage",
            fp16_decoder=config.fp16_decoder,
            decoder=decoder,
            upscaler=spec.upscaler.fingerprint if spec.upscaler else None,
            worldreel_version=metadata.version("worldreel"),
        )
