"""The steady state of a run, or a prediction of it, under the reference ledger's keys."""

import statistics
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.config import EngineConfig
from worldreel.engine.ledger import flops
from worldreel.engine.ledger.memory import plan_memory
from worldreel.engine.ledger.peaks import mfu
from worldreel.engine.ledger.store import REPORT_ROWS, Ledger
from worldreel.engine.link.messages import Work
from worldreel.engine.shapes import TEXT_ROWS, Size, parse_size

VERSION = 1
TOTAL = "flops_per_chunk_all_ranks"
STAGES = ("queue_ms", "conditioning_ms", "denoise_ms", "decode_ms", "upscale_ms", "cache_write_ms", "encode_ms")
WAITS = ("restore_ms", "text_ms", *STAGES)  # all that a chunk can wait for, in order
LEFT_OUT = {
    "recalled": "recalled from a walk",
    "window_filling": "window not yet full",
    "not_committed": "no cache write",
    "other_size": "another size",
    "other_preset": "another preset",
    "image_encoder": "image encoder at work",
}
MEASURED = "Medians over the latest chunks with a full KV window. FLOPs are from shapes; times are rank 0's."
PREDICTED = "Predicted from shapes for a steady chunk on CUDA whose camera frames all differ. Nothing was run."


def median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None


def preset_of(row: dict[str, Any], run: dict[str, Any]) -> dict[str, Any]:
    """Rows from before a stream could choose its preset have their run's."""
    return row.get("preset") or run["preset"]


def waits_of(row: dict[str, Any]) -> dict[str, float | None]:
    return {stage: row.get(stage) for stage in WAITS} | {"restore_ms": (row.get("restore") or {}).get("ms")}


def run_report(ledger: Ledger, run: dict[str, Any], size: str | None = None) -> dict[str, Any]:
    return steady_report(run, ledger.run_rows(run["id"], size=size))


def steady_report(run: dict[str, Any], rows: list[dict[str, Any]]) -> dict[str, Any]:
    """`rows` are ledger rows of one run, oldest first."""
    kept, reasons = _comparable(rows)
    by_work = sorted(kept, key=lambda row: row["executed"]["dit"][TOTAL])
    times = {stage: median(row.get(stage) for row in kept) for stage in (*STAGES, "delivery_interval_ms")}
    times["dit_ms"] = median(row["denoise_ms"] + row["cache_write_ms"] for row in kept if _committed(row))
    latest = rows[-REPORT_ROWS:]
    left_out = {reason: [row for row in latest if reasons.get(id(row)) == reason] for reason in LEFT_OUT}
    return _report(run, by_work[len(kept) // 2] if kept else None, times) | {
        "chunks": len(kept),
        "scope": MEASURED,
        "latest": _averages(latest),
        "left_out": [{"reason": reason} | _averages(group) for reason, group in left_out.items() if group],
    }


def _committed(row: dict[str, Any]) -> bool:
    return bool(row["cache_write_ms"])


def _comparable(rows: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], dict[int, str]]:
    """The steady rows that are like the latest of them, and by the `id` of each other row, why it is not."""
    reasons: dict[int, str] = {}

    def keep(wanted: Callable[[dict[str, Any]], object], reason: str, unless_none: bool = False) -> None:
        nonlocal rows
        if not unless_none or any(map(wanted, rows)):
            reasons.update((id(row), reason) for row in rows if not wanted(row))
            rows = [row for row in rows if wanted(row)]

    keep(lambda row: not row.get("recalled"), "recalled")
    keep(lambda row: row["steady"], "window_filling")
    keep(_committed, "not_committed", unless_none=True)
    keep(lambda row: row["size"] == rows[-1]["size"], "other_size")
    keep(lambda row: row.get("upscale", 1) == rows[-1].get("upscale", 1), "other_size")
    keep(lambda row: row.get("preset") == rows[-1].get("preset"), "other_preset")
    keep(lambda row: not row["work"]["encoded_frames"], "image_encoder", unless_none=True)
    return rows, reasons


def _averages(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Means, because a cost that few chunks pay vanishes in a median."""
    numbers = [row["chunk"] for row in rows]
    waits = list(map(waits_of, rows))
    known = {stage: [ms for times in waits if (ms := times[stage]) is not None] for stage in WAITS}
    return {
        "chunks": len(rows),
        "first_chunk": min(numbers, default=None),
        "last_chunk": max(numbers, default=None),
        "mean_ms": {stage: statistics.fmean(times) if times else None for stage, times in known.items()},
        "max_ms": {stage: max(times, default=None) for stage, times in known.items()},
    }


def predicted_report(spec: ModelSpec, config: EngineConfig, size: Size) -> dict[str, Any]:
    preset, chunk = spec.preset, spec.preset.first_steady_chunk
    camera_frames = preset.chunk_frames * spec.dit.camera
    work = Work(camera_frames=camera_frames, encoded_frames=0, text_rows=TEXT_ROWS, new_prompt=False)
    executed = flops.executed(spec, size, config.ranks, chunk, work, config.split_vae)
    if spec.upscaler:
        executed["upscaler"] = flops.upscaling(spec.upscaler, size, config.ranks, chunk, preset.chunk_frames)
    row = {
        "size": str(size),
        "kv_length": preset.visible_keys(chunk, spec.grid(size).tokens),
        "nominal": {part: vars(count) for part, count in flops.nominal(spec, size, config.ranks, chunk).items()},
        "executed": {part: vars(count) for part, count in executed.items()},
    }
    run = {"model": spec.name, "ranks": config.ranks, "precision": config.precision, "preset": preset.as_dict()}
    memory = vars(plan_memory(spec, config, size, cuda=config.device != "cpu"))
    return _report(run, row, {}) | {"memory_bytes_per_rank": memory, "scope": PREDICTED}


def _report(run: dict[str, Any], row: dict[str, Any] | None, times: dict[str, float | None]) -> dict[str, Any]:
    ranks, peaks = run["ranks"], run.get("peaks", {})
    unknown: dict[str, Any] = dict.fromkeys((TOTAL, "by_family", "calls_by_family", "per_rank"))
    nominal, executed = (row[count] if row else {"dit": unknown, "vae": unknown} for count in ("nominal", "executed"))
    dit_ms, decode_ms, interval = (times.get(name) for name in ("dit_ms", "decode_ms", "delivery_interval_ms"))
    total, total_executed = (row and count["dit"][TOTAL] + count["vae"][TOTAL] for count in (nominal, executed))
    size = parse_size(row["size"]) if row else None
    preset = preset_of(row or {}, run)

    def use(count: Any, ms: float | None, number_type: str) -> float | None:
        return mfu(count, ms, ranks, peaks.get(number_type))

    def executed_part(part: str, ms: float | None) -> dict[str, Any]:
        number_type = run.get("number_types", {}).get("vae" if part == "upscaler" else part)  # it has the decoder's
        counts = {key: executed[part][key] for key in (TOTAL, "by_family", "per_rank")}
        return counts | {"mfu": use(counts[TOTAL], ms, number_type), "peak": number_type}

    upscaler = None
    if "upscaler" in executed:
        upscaler = {"wall_ms": times.get("upscale_ms"), "executed": executed_part("upscaler", times.get("upscale_ms"))}
        total_executed += executed["upscaler"][TOTAL]

    return {
        "version": VERSION,
        "generated_at": datetime.now().astimezone().strftime("%Y-%m-%dT%H:%M:%S%z"),
        "tag": f"{size.height}x{size.width}" if size else None,  # height first, as the reference has it
        "size": str(size) if size else None,
        "run": run,
        "preset": preset,
        "steady_kv": row["kv_length"] if row else None,
        "peaks": {
            "fp8_dense_tflops": peaks.get("fp8"),
            "bf16_dense_tflops": peaks.get("bf16"),
            "tf32_dense_tflops": peaks.get("tf32"),
            "fp32_tflops": peaks.get("fp32"),
        },
        "dit": {
            **nominal["dit"],
            "elementwise_output_elements": None,
            "forwards_per_chunk": preset.get("steps", len(preset["timesteps"])) + 1,
            "wall_ms": dit_ms,
            "mfu_bf16_dense": use(nominal["dit"][TOTAL], dit_ms, "bf16"),
            "gpu_busy_ms_median": None,  # takes a profiler trace: see `worldreel bench --trace`
            "mfu_over_gpu_busy": None,
            "executed": executed_part("dit", dit_ms),
        },
        "vae": {
            **nominal["vae"],
            "decode_ms": decode_ms,
            "mfu_tf32_dense": use(nominal["vae"][TOTAL], decode_ms, "tf32"),
            "mfu_fp32_cuda_cores": use(nominal["vae"][TOTAL], decode_ms, "fp32"),
            "note": "decode_ms includes the conversion to bytes, the gather and the copy to the host.",
            "executed": executed_part("vae", decode_ms),
        },
        "upscaler": upscaler,
        "end_to_end": {
            "delivery_interval_ms": interval,
            "fps": 4000 * preset["chunk_frames"] / interval if interval else None,
            "total_nominal_flops": total,
            "total_executed_flops": total_executed,
            "mfu_bf16_dense_reference": use(total, interval, "bf16"),
            "tflops_per_s_per_gpu": mfu(total, interval, ranks, 1.0),  # type: ignore[arg-type]
        },
        "stages": {stage: times.get(stage) for stage in STAGES if upscaler or stage != "upscale_ms"},
    }
