"""The steady state of a run, or a prediction of it, under the reference ledger's keys."""

import statistics
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.config import EngineConfig
from worldreel.engine.ledger import flops
from worldreel.engine.ledger.memory import plan_memory
from worldreel.engine.ledger.peaks import mfu
from worldreel.engine.link.messages import Work
from worldreel.engine.shapes import TEXT_ROWS, Size, parse_size

VERSION = 1
TOTAL = "flops_per_chunk_all_ranks"
STAGES = ("queue_ms", "conditioning_ms", "denoise_ms", "decode_ms", "cache_write_ms", "encode_ms")
MEASURED = "Medians over the latest chunks with a full KV window. FLOPs are from shapes; times are rank 0's."
PREDICTED = "Predicted from shapes for a steady chunk on CUDA whose camera frames all differ. Nothing was run."


def median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None


def steady_report(run: dict[str, Any], rows: list[dict[str, Any]]) -> dict[str, Any]:
    """`rows` are ledger rows of one run. Only the latest steady one's size is reported, since sizes do not compare."""
    rows = [row for row in rows if row["steady"] and row["cache_write_ms"] is not None]
    rows = [row for row in rows if row["size"] == rows[-1]["size"]]
    rows = [row for row in rows if not row["work"]["encoded_frames"]] or rows  # the condition encoder soon stops
    by_work = sorted(rows, key=lambda row: row["executed"]["dit"][TOTAL])
    times = {stage: median(row[stage] for row in rows) for stage in STAGES}
    times["dit_ms"] = median(row["denoise_ms"] + row["cache_write_ms"] for row in rows)
    times["delivery_interval_ms"] = median(row["delivery_interval_ms"] for row in rows)
    return _report(run, by_work[len(rows) // 2] if rows else None, times) | {"chunks": len(rows), "scope": MEASURED}


def predicted_report(spec: ModelSpec, config: EngineConfig, size: Size) -> dict[str, Any]:
    preset, chunk = spec.preset, spec.preset.first_steady_chunk
    camera_frames = preset.chunk_frames * spec.dit.camera
    work = Work(camera_frames=camera_frames, encoded_frames=0, text_rows=TEXT_ROWS, new_prompt=False)
    executed = flops.executed(spec, size, config.ranks, chunk, work, config.split_vae)
    row = {
        "size": str(size),
        "kv_length": preset.window * size.tokens,
        "nominal": {part: vars(count) for part, count in flops.nominal(spec, size, config.ranks, chunk).items()},
        "executed": {part: vars(count) for part, count in executed.items()},
    }
    run = {"model": spec.name, "ranks": config.ranks, "precision": config.precision, "preset": vars(preset)}
    memory = vars(plan_memory(spec, config, size, cuda=config.device != "cpu"))
    return _report(run, row, {}) | {"memory_bytes_per_rank": memory, "scope": PREDICTED}


def _report(run: dict[str, Any], row: dict[str, Any] | None, times: dict[str, float | None]) -> dict[str, Any]:
    ranks, peaks = run["ranks"], run.get("peaks", {})
    unknown: dict[str, Any] = dict.fromkeys((TOTAL, "by_family", "calls_by_family", "per_rank"))
    nominal, executed = (row[count] if row else {"dit": unknown, "vae": unknown} for count in ("nominal", "executed"))
    dit_ms, decode_ms, interval = (times.get(name) for name in ("dit_ms", "decode_ms", "delivery_interval_ms"))
    total, total_executed = (row and count["dit"][TOTAL] + count["vae"][TOTAL] for count in (nominal, executed))
    size = parse_size(row["size"]) if row else None

    def use(count: Any, ms: float | None, number_type: str) -> float | None:
        return mfu(count, ms, ranks, peaks.get(number_type))

    def executed_part(part: str, ms: float | None) -> dict[str, Any]:
        number_type = run.get("number_types", {}).get(part)
        counts = {key: executed[part][key] for key in (TOTAL, "by_family", "per_rank")}
        return counts | {"mfu": use(counts[TOTAL], ms, number_type), "peak": number_type}

    return {
        "version": VERSION,
        "generated_at": datetime.now().astimezone().strftime("%Y-%m-%dT%H:%M:%S%z"),
        "tag": f"{size.height}x{size.width}" if size else None,  # height first, as the reference has it
        "size": str(size) if size else None,
        "run": run,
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
            "forwards_per_chunk": len(run["preset"]["timesteps"]) + 1,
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
        "end_to_end": {
            "delivery_interval_ms": interval,
            "fps": 4000 * run["preset"]["chunk_frames"] / interval if interval else None,
            "total_nominal_flops": total,
            "total_executed_flops": total_executed,
            "mfu_bf16_dense_reference": use(total, interval, "bf16"),
            "tflops_per_s_per_gpu": mfu(total, interval, ranks, 1.0),  # type: ignore[arg-type]
        },
        "stages": {stage: times.get(stage) for stage in STAGES},
    }
