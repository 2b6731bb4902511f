"""What an operator chooses. Each field is also a flag and a WORLDREEL_* variable, with this description as its help."""

import re
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from worldreel.engine.errors import InputError, first_problem
from worldreel.engine.presets import Preset, override
from worldreel.engine.shapes import Size, parse_size

DEFAULT_DATA_DIR = Path("~/.local/share/worldreel")


def check_device(device: str) -> str:
    if device.lower().startswith("mps"):
        raise InputError("Apple's GPUs (mps) are not supported. On a Mac, give cpu, which runs the demo", "device")
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", device):
        raise InputError(f"must be auto, cpu, cuda, or cuda:N for one NVIDIA card, not {device[:40]!r}", "device")
    return device


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def checked(cls, **values: Any) -> Self:
        try:
            return cls(**values)
        except ValidationError as error:
            raise first_problem(error) from None


class PresetOptions(Options):
    """The engine's are the defaults, and a request may have its own. An alias is a field's name in the APIs."""

    sink: int | None = Field(None, ge=0, description="Latent frames from the start that are never evicted (6).")
    window: int | None = Field(None, ge=1, le=1024, description="Latent frames seen, sink and chunk included (18).")
    chunk_frames: int | None = Field(None, ge=1, le=32, description="Latent frames in a chunk (3).")
    shift: float | None = Field(
        None, gt=0, le=100, serialization_alias="flow_shift", description="The noise schedule's shift (5)."
    )
    steps: int | None = Field(
        None,
        ge=1,
        serialization_alias="num_inference_steps",
        description="Denoising steps (4). Fewer are faster, and look worse.",
    )

    def over(self, preset: Preset) -> Preset:
        return override(preset, self.sink, self.window, self.chunk_frames, self.shift, self.steps)


class EngineConfig(PresetOptions):
    model: str = Field(
        "demo",
        description="demo, lingbot-14b, lingbot-1.3b, abot-5b, a hub id or a path. "
        "For timing: random:14b, random:1.3b or random:abot-5b.",
    )
    base_model: str | None = Field(None, description="Where the VAE and text encoder come from, if --model has none.")
    ranks: int = Field(1, ge=1, le=64, description="Processes that share each chunk, one for each GPU.")
    device: str = Field("auto", description="auto, cpu, cuda, or cuda:N for all ranks on one card.")
    precision: Literal["exact", "fast"] = Field("exact", description="fast: FP8 or BF16, whichever the device has.")
    fp8_attention: bool = Field(False, description="FP8 self-attention and KV cache. Can ruin long clips.")
    fp16_decoder: bool = Field(False, description="On CUDA, decode in FP16: faster than TF32, and finer than BF16.")
    attention: Literal["auto", "flash3", "flash2", "cudnn", "sdpa", "sage"] = Field(
        "auto", description="Attention kernel. sage is lossy, so auto never takes it."
    )
    eager: bool = Field(False, description="On CUDA, skip compilation and graphs.")
    split_vae: bool = Field(True, description="Split the VAE by width across the ranks.")
    preset: str | None = Field(None, description="A named schedule and window, instead of the model's default.")
    decoder: str | None = Field(
        None, description="A faster, softer decoder (TAEHV): tiny for the model's own, or a file."
    )
    decoder_latents: Literal["auto", "normalised", "raw"] = Field(
        "auto", description="What --decoder takes: normalised as taew2_1, raw as lighttaew2_1, or auto by those names."
    )
    upscaler: Path | None = Field(
        None, description="A Real-ESRGAN compact model's file, for requests that ask to upscale. The demo has its own."
    )
    overlap: bool = Field(True, description="On CUDA, exchange between ranks while computing.")
    text_encoder: Literal["auto", "device", "host"] = Field("auto", description="Where the text encoder lives.")
    max_size: str = Field("832x480", description="Requests may have up to this area. CUDA warms up at this size.")
    max_streams: int | None = Field(None, ge=1, le=256, description="Slots for clips and streams. By default up to 4.")
    park_memory_gb: float = Field(
        4, ge=0, description="Host memory, for all ranks together, in which streams without a slot keep their state."
    )
    peak_tflops: float | None = Field(None, gt=0, description="One rank's peak rate, for the MFU of an unknown device.")
    data_dir: Path = Field(DEFAULT_DATA_DIR, description="Holds sessions, clips, the ledger and compile caches.")
    ledger_rows: int = Field(100_000, ge=1, description="The ledger keeps this many of the latest chunks.")
    hang_timeout: float = Field(45, gt=0, description="Seconds without progress before the ranks count as hung.")
    rank_address: str | None = Field(None, description="HOST:PORT where ranks started by torchrun connect.")
    rank_secret: str | None = Field(
        None, repr=False, exclude=True, description="A secret of 16 characters or more that those ranks share."
    )

    # Otherwise the ranks write straight to standard error, where they can draw progress bars.
    logs_rank_output: ClassVar[bool] = False

    @field_validator("device")
    @classmethod
    def _check_device(cls, device: str) -> str:
        return check_device(device)

    @property
    def largest(self) -> Size:
        return parse_size(self.max_size, "max_size")

    @property
    def lossy_attention(self) -> str | None:
        """Its name, if self-attention has fewer bits than `precision` says."""
        if self.fp8_attention:
            return "fp8"
        return "sage" if self.attention == "sage" else None

    @property
    def precision_name(self) -> str:
        """As the ledger records it."""
        return f"{self.precision}+{self.lossy_attention}-attention" if self.lossy_attention else self.precision

    @property
    def half_decoder(self) -> str | None:
        """The decoder's 16-bit number type, if it has one."""
        if self.fp16_decoder:
            return "fp16"
        return "bf16" if self.precision == "fast" else None

    @property
    def home(self) -> Path:
        return self.data_dir.expanduser().absolute()

    def check_heads(self, heads: int) -> None:
        if heads % self.ranks:
            raise InputError(f"the model's {heads} attention heads do not divide among {self.ranks} ranks", "ranks")
