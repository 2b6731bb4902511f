"""The ledger's row for a chunk: the one source of the metrics, the stream's metadata and the reports."""

import functools
import secrets
import time
from dataclasses import dataclass, field, replace
from typing import Any

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.config import EngineConfig
from worldreel.engine.ledger import flops
from worldreel.engine.ledger.peaks import device_peaks, mfu
from worldreel.engine.link.messages import Done, Ready, Work
from worldreel.engine.presets import Preset
from worldreel.engine.shapes import Size


@dataclass
class Run:
    """What is in force from a start of the engine to its end."""

    config: EngineConfig
    spec: ModelSpec
    ready: Ready
    id: str = field(default_factory=lambda: f"run_{secrets.token_hex(6)}")

    def __post_init__(self) -> None:
        self.counts = functools.lru_cache(256)(self._counts)  # steady chunks are all alike

    def _counts(
        self, size: Size, preset: Preset, chunk: int, work: Work, recalled: bool, upscaled: bool
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        spec = replace(self.spec, preset=preset)
        nominal = flops.nominal(spec, size, self.config.ranks, chunk)
        cpu, fast = self.ready.device == "cpu", self.config.precision == "fast"
        executed = flops.executed(spec, size, self.config.ranks, chunk, work, self.config.split_vae, cpu, fast)
        if upscaled and spec.upscaler:
            executed["upscaler"] = flops.upscaling(spec.upscaler, size, self.config.ranks, chunk, preset.chunk_frames)
        if recalled:
            nominal["dit"] = executed["dit"] = flops.Count(0, {}, {})
        return {part: vars(n) for part, n in nominal.items()}, {part: vars(n) for part, n in executed.items()}

    @property
    def peaks(self) -> dict[str, float]:
        return device_peaks(self.ready.device_name, self.config.peak_tflops)

    @property
    def number_types(self) -> dict[str, str]:
        """What each stage's matmuls run in, and so which peak it is held against."""
        cuda = self.ready.device == "cuda"
        dit = "bf16" if cuda else "fp32"
        if self.config.precision == "fast":
            dit = "fp8" if cuda and self.ready.has_fp8 else "bf16"
        if self.config.half_decoder:
            return {"dit": dit, "vae": "bf16"}  # FP16 has the same peak
        return {"dit": dit, "vae": "tf32" if cuda else "fp32"}

    def describe(self) -> dict[str, Any]:
        tiny = self.spec.tiny_decoder
        return {
            "id": self.id,
            "model": self.spec.name,
            "random_weights": self.spec.files is None,
            **self.config.model_dump(include={"ranks", "precision", "fp8_attention", "eager", "split_vae"}),
            **self.ready.model_dump(exclude={"type", "has_fp8"}),
            "preset": self.spec.preset.as_dict(),
            "tiny_decoder": tiny and {"file": tiny.path and tiny.path.name, "latents": tiny.latents},
            "upscaler": self.spec.upscaler and self.spec.upscaler.fingerprint,
            "peaks": self.peaks,
            "number_types": self.number_types,
        }


@dataclass
class Row:
    """Times are rank 0's, which holds the frames. What was not measured is None. docs/ledger.md has each field."""

    run_id: str
    session_id: str
    chunk: int
    created_at: float
    size: str
    kv_length: int
    steady: bool
    precision: str
    decoder: str
    work: dict[str, Any]
    nominal: dict[str, dict[str, Any]]
    executed: dict[str, dict[str, Any]]
    conditioning_ms: float
    denoise_ms: float
    decode_ms: float
    cache_write_ms: float | None = None
    queue_ms: float | None = None
    encode_ms: float | None = None
    first_frame: int = 0
    frames: int = 0
    mfu: dict[str, dict[str, Any]] = field(default_factory=dict)
    ranks: list[dict[str, Any]] = field(default_factory=list)
    events: list[dict[str, Any]] = field(default_factory=list)
    deadline_slack_ms: float | None = None
    decoded_s: float | None = None
    sent_s: float | None = None
    displayed_s: float | None = None
    delivery_interval_ms: float | None = None
    fps: float | None = None
    preset: dict[str, Any] = field(default_factory=dict)
    text_ms: float | None = None
    recalled: bool = False
    restore: dict[str, float] | None = None
    upscale: int = 1
    upscale_ms: float | None = None

    @property
    def rank_ms(self) -> float:
        """For how long it occupied each rank."""
        stages = self.conditioning_ms, self.denoise_ms, self.decode_ms, self.upscale_ms, self.cache_write_ms
        return sum(ms or 0 for ms in stages)


def start_row(
    run: Run,
    session_id: str,
    chunk: int,
    size: Size,
    preset: Preset,
    work: Work,
    times: dict[str, float],
    recalled: bool = False,
    upscale: int = 1,
) -> Row:
    """A chunk is `recalled` if it was decoded from a walk's latents."""
    config, visible = run.config, preset.visible_frames(chunk)
    nominal, executed = run.counts(size, preset, min(chunk, preset.first_steady_chunk), work, recalled, upscale > 1)
    return Row(
        run_id=run.id,
        session_id=session_id,
        chunk=chunk,
        created_at=time.time(),
        size=str(size),
        kv_length=preset.visible_keys(chunk, run.spec.grid(size).tokens),
        steady=chunk > 0 and visible == preset.window and not recalled,
        preset=preset.as_dict(),
        recalled=recalled,
        precision=config.precision_name,
        decoder=(config.half_decoder or run.number_types["vae"]) + "+tiny" * bool(run.spec.tiny_decoder),
        work=work.model_dump(),
        nominal=nominal,
        executed=executed,
        conditioning_ms=times["conditioning"],
        denoise_ms=times["denoise"],
        decode_ms=times["decode"],
        upscale=upscale,
        upscale_ms=times["upscale"] if upscale > 1 else None,
    )


def utilisation(row: Row, run: Run, cache_write_ms: float | None) -> dict[str, dict[str, Any]]:
    times = {
        "dit": row.denoise_ms + cache_write_ms if cache_write_ms and not row.recalled else None,
        "vae": row.decode_ms,
    }
    result = {}
    for part, ms in times.items():
        number_type = run.number_types[part]
        peak = run.peaks.get(number_type)
        result[part] = {"peak": number_type, "peak_tflops": peak} | {
            name: mfu(counts[part]["flops_per_chunk_all_ranks"], ms, run.config.ranks, peak)
            for name, counts in (("nominal", row.nominal), ("executed", row.executed))
        }
    return result


def early_facts(row: Row, run: Run, earlier_cache_write_ms: float) -> dict[str, Any]:
    """Frames leave before their own commit, so their reader is told of the one that they waited for."""
    totals = {
        count: {stage: flops["flops_per_chunk_all_ranks"] for stage, flops in getattr(row, count).items()}
        for count in ("nominal", "executed")
    }
    mfu = utilisation(row, run, earlier_cache_write_ms)
    return {"cache_write_ms": earlier_cache_write_ms, "mfu": mfu, "flops": totals}


def complete_row(row: Row, run: Run, done: list[Done]) -> None:
    row.cache_write_ms = done[0].times.get("cache_write", 0.0)
    row.mfu = utilisation(row, run, row.cache_write_ms)
    row.ranks = [
        {f"{stage}_ms": ms for stage, ms in rank.times.items()}
        | rank.model_dump(include={"memory_bytes", "peak_memory_bytes"})
        for rank in done
    ]
