"""What an operator chooses. Each field is also a flag and a WORLDREEL_* variable, with this description as its help."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from worldreel.engine.errors import InputError, first_problem
from worldreel.engine.presets import Preset, override
from worldreel.engine.shapes import Size, parse_size

DEFAULT_DATA_DIR = Path("~/.local/share/worldreel")


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def checked(cls, **values: Any) -> Self:
        try:
            return cls(**values)
        except ValidationError as error:
            raise first_problem(error) from None


class PresetOptions(Options):
    """The engine's are the defaults, and a request may have its own."""

    sink: int | None = Field(None, ge=0, description="Latent frames from the start that are never evicted (6).")
    window: int | None = Field(None, ge=1, le=1024, description="Latent frames visible, sink and chunk included (18).")
    chunk_frames: int | None = Field(None, ge=1, le=32, description="Latent frames in a chunk (3).")
    shift: float | None = Field(None, gt=0, le=100, description="The schedule's shift (5).")
    steps: int | None = Field(None, ge=1, description="Denoising steps (4). Fewer are faster, and look worse.")

    def over(self, preset: Preset) -> Preset:
        return override(preset, self.sink, self.window, self.chunk_frames, self.shift, self.steps)


class EngineConfig(PresetOptions):
    model: str = Field("demo", description="A hub id, a folder, a checkpoint, demo, random:14b or random:1.3b.")
    base_model: str | None = Field(None, description="Where the VAE and text encoder come from, if --model has none.")
    ranks: int = Field(1, ge=1, le=64, description="Processes that share each chunk: one for each GPU.")
    device: str = Field(
        "auto",
        pattern=r"^(auto|cpu|cuda(:[0-9]+)?)$",
        description="auto, cpu, cuda, or cuda:N for all ranks on one card.",
    )
    precision: Literal["exact", "fast"] = Field("exact", description="fast: FP8 or BF16, whichever the device has.")
    fp8_attention: bool = Field(False, description="FP8 self-attention and KV cache. Can ruin long clips.")
    attention: Literal["auto", "flash3", "flash2", "cudnn", "sdpa"] = Field("auto", description="Attention kernel.")
    eager: bool = Field(False, description="On CUDA, skip compilation and graphs.")
    split_vae: bool = Field(True, description="Split the VAE by width across the ranks.")
    preset: str | None = Field(None, description="A named schedule and window, instead of the model's default.")
    decoder: str | None = Field(None, description="A tiny decoder (TAEHV) instead of the VAE's: faster, and softer.")
    decoder_latents: Literal["auto", "normalised", "raw"] = Field(
        "auto", description="What --decoder takes: normalised as taew2_1, raw as lighttaew2_1, or auto by those names."
    )
    overlap: bool = Field(True, description="On CUDA, exchange between ranks while computing.")
    text_encoder: Literal["auto", "device", "host"] = Field("auto", description="Where the text encoder lives.")
    max_size: str = Field("832x480", description="Requests may have up to this area. CUDA warms up at this size.")
    max_streams: int | None = Field(None, ge=1, le=256, description="Slots for clips and streams (from free memory).")
    peak_tflops: float | None = Field(None, gt=0, description="One rank's peak rate, for the MFU of an unknown device.")
    data_dir: Path = Field(DEFAULT_DATA_DIR, description="Holds the ledger, jobs, clips and compile caches.")
    ledger_rows: int = Field(100_000, ge=1, description="The ledger keeps this many of the latest chunks.")
    hang_timeout: float = Field(45, gt=0, description="Seconds without progress before the ranks count as hung.")
    rank_address: str | None = Field(None, description="HOST:PORT where ranks started by torchrun connect.")
    rank_secret: str | None = Field(None, repr=False, exclude=True, description="Shared with those ranks.")

    @property
    def largest(self) -> Size:
        return parse_size(self.max_size, "max_size")

    @property
    def home(self) -> Path:
        return self.data_dir.expanduser().absolute()

    def check_heads(self, heads: int) -> None:
        if heads % self.ranks:
            raise InputError(f"the model's {heads} attention heads do not divide among {self.ranks} ranks", "ranks")
