"""A picture of a run or a session: each chunk's stages against its deadline, and its MFU."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from worldreel.engine.errors import InputError
from worldreel.engine.files import whole_file
from worldreel.engine.inputs.timing import DEFAULT_FPS
from worldreel.engine.ledger.report import preset_of, waits_of

STAGE_COLOURS = {
    "restore": "#555555",
    "text": "#F0E442",
    "queue": "#BBBBBB",
    "conditioning": "#E69F00",
    "denoise": "#0072B2",
    "decode": "#009E73",
    "upscale": "#8FD9C0",
    "cache_write": "#56B4E9",
    "encode": "#CC79A7",
}
PARTS = {"dit": ("DiT", STAGE_COLOURS["denoise"]), "vae": ("VAE", STAGE_COLOURS["decode"])}


def draw_chunks(run: dict[str, Any], rows: list[dict[str, Any]], path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"must end in .png, .svg or .pdf, not {path}", "plot")
    if not rows:
        raise InputError(f"{run['id']} has no such chunks to draw", "plot")
    figure = Figure(figsize=(10, 6), layout="constrained")
    times, use = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    sizes = ", ".join(sorted({row["size"] for row in rows})[:4])
    title = f"{run['model']} at {sizes} on {run['ranks']} x {run['device_name']}, {run['precision']}"
    alone = len({row["session_id"] for row in rows}) == 1
    figure.suptitle(f"{rows[0]['session_id']}: {title}" if alone else title, parse_math=False, wrap=True)
    places = np.arange(len(rows)) + (rows[0]["chunk"] if alone else 0)
    draw_times(times, places, rows, [4000 * preset_of(row, run)["chunk_frames"] / DEFAULT_FPS for row in rows])
    draw_mfu(use, places, rows)
    use.set(xlabel="chunk" if alone else "chunk, in the order made", xlim=(places[0] - 0.5, places[-1] + 0.5))
    use.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    path = path.expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    with whole_file(path) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower(), dpi=120)


def draw_times(axes: Axes, places: np.ndarray, rows: list[dict[str, Any]], deadlines_ms: list[float]) -> None:
    edges, below = np.append(places, places[-1] + 1) - 0.5, np.zeros(len(rows))
    for stage, colour in STAGE_COLOURS.items():
        above = below + [waits_of(row)[f"{stage}_ms"] or 0 for row in rows]
        axes.stairs(above, edges, baseline=below, fill=True, color=colour, label=stage.replace("_", " "))
        below = above
    intervals = np.array([row["delivery_interval_ms"] for row in rows], dtype=float)
    axes.plot(places, intervals, "k.", markersize=4, label="delivery interval")
    axes.stairs(
        deadlines_ms, edges, baseline=None, color="#D55E00", linestyle="--", label=f"deadline at {DEFAULT_FPS} fps"
    )
    axes.set(ylabel="ms", ylim=(0, 1.15 * max(below.max(), *deadlines_ms)))  # a paused stream must not set the scale
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, reverse=True)


def draw_mfu(axes: Axes, places: np.ndarray, rows: list[dict[str, Any]]) -> None:
    for part, (name, colour) in PARTS.items():
        for count, style in (("nominal", ":"), ("executed", "-")):
            values = np.array([row["mfu"].get(part, {}).get(count) for row in rows], dtype=float)
            if np.isfinite(values).any():
                axes.plot(places, values, f".{style}", color=colour, markersize=3, label=f"{name}, {count}")
    axes.set_ylabel("MFU")
    if axes.lines:
        axes.set_ylim(bottom=0)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    else:
        axes.set_yticks([])
        note = "This device's peak rate is unknown. Run with --peak-tflops for an MFU."
        axes.text(0.5, 0.5, note, ha="center", va="center", transform=axes.transAxes)
