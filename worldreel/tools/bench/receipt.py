"""A receipt: what was run, and figures that are a function of its rows alone."""

import json
import os
import platform
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from importlib import metadata
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from worldreel.engine.errors import InputError
from worldreel.engine.ledger.peaks import mfu
from worldreel.engine.ledger.report import TOTAL

VERSION = 1
RECEIPT_FILE, ROWS_FILE = "receipt.json", "rows.jsonl"
WARM_UP, MEASURED, TRACED = "warm_up", "measured", "traced"
RANK_STAGES = ("conditioning", "denoise", "decode", "cache_write")
PARTS = {"dit": ("denoise", "cache_write"), "vae": ("decode",)}
COUNTS = ("nominal", "executed")
PACKAGES = ("worldreel", "torch", "triton", "fa3-fwd", "flash-attn", "av", "pillow")

Rows = list[dict[str, Any]]


def spread(values: Iterable[float | None]) -> dict[str, float] | None:
    known = [value for value in values if value is not None]
    if not known:
        return None
    return {"mean": fmean(known)} | {f"p{q}": float(np.percentile(known, q)) for q in (50, 90, 99)}


def stage_ms(row: dict[str, Any], stages: Iterable[str] = RANK_STAGES) -> float:
    return sum(row[f"{stage}_ms"] for stage in stages)


def figures(rows: Rows) -> dict[str, Any]:
    warm, steady, traced = ([row for row in rows if row["phase"] == phase] for phase in (WARM_UP, MEASURED, TRACED))
    first, frames = rows[0], sum(row["frames"] for row in steady)
    times = {stage: spread(row[f"{stage}_ms"] for row in steady) for stage in ("queue", *RANK_STAGES, "encode")}
    times["dit"] = spread(stage_ms(row, PARTS["dit"]) for row in steady)
    times["chunk"] = spread(stage_ms(row) for row in steady)
    times["delivery_interval"] = spread(row["delivery_interval_ms"] for row in steady)
    return {
        "start": {
            "load_s": first.get("load_s"),
            "compile_s": first.get("compile_s"),
            "first_chunk_ms": 1000 * first["sent_s"],
        },
        "chunks": {WARM_UP: len(warm), MEASURED: len(steady), TRACED: len(traced)},
        "work": {"camera_frames": fmean(row["work"]["camera_frames"] for row in steady)},
        "ms": times,
        "fps": {
            "compute": 1000 * frames / sum(stage_ms(row) for row in steady),
            "delivered": 1000 * frames / sum(row["delivery_interval_ms"] for row in steady),
        },
        "mfu": {part: _utilisation(steady, part) for part in PARTS},
        "peak_memory_bytes": max(rank["peak_memory_bytes"] for row in warm + steady for rank in row["ranks"]),
        "gpu_busy": _gpu_busy(traced),
        "client": _client(rows) if "client" in first else None,
    }


def _utilisation(rows: Rows, part: str) -> dict[str, Any]:
    peak, ms = rows[0]["mfu"][part], sum(stage_ms(row, PARTS[part]) for row in rows)
    return {"peak": peak["peak"], "peak_tflops": peak["peak_tflops"]} | {
        count: mfu(sum(row[count][part][TOTAL] for row in rows), ms, len(rows[0]["ranks"]), peak["peak_tflops"])
        for count in COUNTS
    }


def _gpu_busy(rows: Rows) -> Rows | None:
    """For each rank. A collective's kernel counts as busy while it waits for the other ranks."""
    if not rows or any(rank is None for row in rows for rank in row["trace"]):
        return None
    result = []
    for rank in range(len(rows[0]["trace"])):
        traces = [row["trace"][rank] for row in rows]
        entry: dict[str, Any] = {"host_waits": sum(trace["host_waits"] for trace in traces)}
        for part, stages in PARTS.items():
            ms = fmean(sum(trace["busy_ms"][stage] for stage in stages) for trace in traces)
            flops = {count: sum(row[count][part]["per_rank"][str(rank)] for row in rows) for count in COUNTS}
            peak = rows[0]["mfu"][part]["peak_tflops"]
            entry[part] = {"ms": ms} | {f"{count}_mfu": mfu(flops[count], ms * len(rows), 1, peak) for count in COUNTS}
        result.append(entry)
    return result


def _client(rows: Rows) -> dict[str, Any]:
    """Times on the client's clock, which starts when it begins to connect."""
    steady = [index for index, row in enumerate(rows) if row["phase"] == MEASURED]
    seen = [row["client"] for row in rows]
    intervals = [1000 * (seen[i]["received_s"] - seen[i - 1]["received_s"]) for i in steady]
    return {
        "first_frame_ms": 1000 * seen[0]["received_s"],
        "interval_ms": spread(intervals),
        "key_to_frame_ms": spread(1000 * (seen[i]["received_s"] - s) for i in steady for s in seen[i]["keys_sent_s"]),
        "fps": 1000 * sum(rows[i]["frames"] for i in steady) / sum(intervals),
    }


def this_machine() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {"commit": _commit(), "versions": versions, "cpus": os.cpu_count(), "load_average": os.getloadavg()[0]}


def _commit() -> str | None:
    """Of the checkout that this code runs from. An installed package has none."""
    root = Path(__file__).parents[3]
    if (root / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
            return subprocess.run(command, cwd=root, capture_output=True, text=True, check=True).stdout.strip()
    return None


def write_receipt(folder: Path, run: dict[str, Any], workload: dict[str, Any], rows: Rows) -> dict[str, Any]:
    """`run` is the ledger's description of the engine."""
    receipt = {
        "version": VERSION,
        "created_at": datetime.now().astimezone().isoformat(timespec="seconds"),
        "machine": this_machine(),
        "run": run,
        "workload": workload,
        "figures": figures(rows),
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / ROWS_FILE).write_text("".join(json.dumps({"version": VERSION} | row) + "\n" for row in rows))
    (folder / RECEIPT_FILE).write_text(json.dumps(receipt, indent=1) + "\n")
    return receipt


def read_receipt(path: Path) -> dict[str, Any]:
    """From its file or its folder."""
    file = path / RECEIPT_FILE if path.is_dir() else path
    try:
        receipt = json.loads(file.read_bytes())
    except ValueError as error:
        raise InputError(f"{file} is not a receipt: {error}") from error
    if not isinstance(receipt, dict) or not {"version", "machine", "run", "workload", "figures"} <= receipt.keys():
        raise InputError(f"{file} is not a receipt")
    if receipt["version"] != VERSION:
        raise InputError(f"{file} is a receipt of version {receipt['version']}, and this release reads {VERSION}")
    return receipt
