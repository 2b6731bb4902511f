"""`worldreel ledger`: a run's steady state, a prediction of one, or a session's chunks."""

import json
import re
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from worldreel.commands.options import SERVING_ONLY, typed_flags, with_options
from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.config import EngineConfig
from worldreel.engine.errors import InputError
from worldreel.engine.ledger.planner import LARGE
from worldreel.engine.ledger.report import TOTAL, predicted_report, run_report
from worldreel.engine.ledger.store import FILE, REPORT_ROWS, Ledger
from worldreel.engine.shapes import parse_size
from worldreel.tools.forecast import forecast_report, print_forecast
from worldreel.tools.sessions import print_chunks, print_left_out, print_sessions

RUNNING_ONLY = ("eager", "max_size", "peak_tflops", "ledger_rows", "hang_timeout")
VIEWS = {  # the options that each way of looking at the ledger uses
    "predict": {"predict", "size", "gpu", *EngineConfig.model_fields},
    "sessions": {"sessions", "after"},
    "session": {"session", "after", "plot"},
    "run": {"run", "size", "plot"},
}
PAGE_SESSIONS = 50


@with_options(EngineConfig, without=SERVING_ONLY + RUNNING_ONLY)
def ledger(
    config: EngineConfig,
    context: typer.Context,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    predict: Annotated[bool, typer.Option("--predict", help="FLOPs and memory from shapes alone.")] = False,
    gpu: Annotated[str | None, typer.Option(help="With --predict: does it fit this card, and how fast?")] = None,
    size: Annotated[str | None, typer.Option(help="WIDTHxHEIGHT to report on, or to predict for.")] = None,
    run: Annotated[str | None, typer.Option(help="A run's id. By default, the latest.")] = None,
    sessions: Annotated[bool, typer.Option("--sessions", help="List the latest streams and clips.")] = False,
    session: Annotated[str | None, typer.Option(help="Show each chunk of this stream or clip.")] = None,
    after: Annotated[str | None, typer.Option(help="The session or chunk with which the page before ended.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Also draw the chunks into this .png, .svg or .pdf.")] = None,
) -> None:
    """Report FLOPs, times and MFU. It shows the steady state of a run, or each chunk of a session."""
    view = "predict" if predict else "sessions" if sessions else "run" if session is None else "session"
    refuse_unused(context, view)
    chosen = None if size is None else parse_size(size)
    if gpu is not None:
        # The demo runs anywhere, so the question is about the published model unless another is named.
        model = LARGE if getattr(context.get_parameter_source("model"), "name", "") == "DEFAULT" else config.model
        planned = config.model_copy(update={"model": model, "max_size": str(chosen or config.largest)})
        report = forecast_report(planned, gpu)
        return print_json(report) if as_json else print_forecast(report)
    if predict:
        report = predicted_report(find_model(config, weights=False), config, chosen or config.largest)
        return print_json(report) if as_json else print_report(report)
    if not (config.home / FILE).exists():
        raise InputError(f"{config.home} has no ledger yet", "data_dir")
    with closing(Ledger(config.home)) as store:
        if sessions:
            show_sessions(store, after, as_json)
        elif session is not None:
            show_session(store, session, after, plot, as_json)
        else:
            show_run(store, run, chosen and str(chosen), plot, as_json)


def refuse_unused(context: typer.Context, view: str) -> None:
    for name in sorted(typed_flags(context) - {"data_dir", "as_json"} - VIEWS[view]):
        if name in VIEWS["predict"] - {"size"}:
            raise InputError("goes with --predict; a stored run has its own", name)
        if view == "predict":
            raise InputError("needs a measured run, so it does not go with --predict", name)
        raise InputError("goes with --sessions or --session" if view == "run" else f"does not go with --{view}", name)


def show_sessions(store: Ledger, after: str | None, as_json: bool) -> None:
    page = store.sessions(PAGE_SESSIONS, after)
    if as_json:
        return print_json(page)
    print_sessions(page)
    if len(page) == PAGE_SESSIONS:
        print(f"For earlier ones, add --after {page[-1]['id']}")


def show_session(store: Ledger, session: str, after: str | None, plot: Path | None, as_json: bool) -> None:
    if after is not None and not re.fullmatch(r"[0-9]{1,18}", after):
        raise InputError(f"must be a chunk's number, not {after!r}", "after")
    rows = store.session_rows(session, int(after or -1), REPORT_ROWS)
    if not rows:
        raise InputError(f"the ledger has no such chunks of {session!r}; --sessions lists what it has", "session")
    if plot is not None:
        from worldreel.tools.plot import draw_chunks

        draw_chunks(described(store, rows[-1]["run_id"]), rows, plot)
    if as_json:
        return print_json(rows)
    print_chunks(rows)
    if len(rows) == REPORT_ROWS:
        print(f"For later ones, add --after {rows[-1]['chunk']}")


def show_run(store: Ledger, run_id: str | None, size: str | None, plot: Path | None, as_json: bool) -> None:
    run = described(store, run_id)
    report = run_report(store, run, size)
    if plot is not None:
        from worldreel.tools.plot import draw_chunks

        draw_chunks(run, store.run_rows(run["id"], size=size)[-REPORT_ROWS:], plot)
    if as_json:
        return print_json(report)
    print_report(report)
    print_left_out(report)


def described(store: Ledger, run_id: str | None) -> dict[str, Any]:
    if (run := store.run(run_id)) is None:
        raise InputError(f"the ledger in {store.file.parent} has no {f'run {run_id}' if run_id else 'chunks yet'}")
    return run


def print_json(value: object) -> None:
    print(json.dumps(value, indent=1))


def print_report(report: dict[str, Any]) -> None:
    def show(value: float | None, scale: float = 1.0, unit: str = "") -> str:
        return "-" if value is None else f"{value * scale:,.{1 if abs(value * scale) >= 10 else 3}f}{unit}"

    console, run, whole = Console(markup=False, highlight=False), report["run"], report["end_to_end"]
    console.print(f"{run['model']} on {run['ranks']} x {run.get('device_name', 'any GPU')}, {run['precision']}")
    if report["steady_kv"] is None:
        console.print(
            f"No chunk of {run['id']} had a full KV window, so there is no steady state. Make a longer video."
        )
        return
    console.print(f"{report['size']}, KV length {report['steady_kv']}. {report['scope']}")
    table = Table("Part", "ms", "Nominal TFLOP", "Executed TFLOP", "Peak", "Nominal MFU", "Executed MFU")
    for name, part, ms in (("DiT", report["dit"], "wall_ms"), ("VAE", report["vae"], "decode_ms")):
        executed = part["executed"]
        nominal_mfu = executed["mfu"] and executed["mfu"] * part[TOTAL] / executed[TOTAL]
        counts = show(part[TOTAL], 1e-12), show(executed[TOTAL], 1e-12)
        uses = show(nominal_mfu, 100, "%"), show(executed["mfu"], 100, "%")
        table.add_row(name, show(part[ms]), *counts, executed["peak"] or "-", *uses)
    if report["upscaler"]:
        executed, ms = report["upscaler"]["executed"], show(report["upscaler"]["wall_ms"])
        count, use = show(executed[TOTAL], 1e-12), show(executed["mfu"], 100, "%")
        table.add_row("Upscaler", ms, "-", count, executed["peak"] or "-", "-", use)
    console.print(table)
    if "memory_bytes_per_rank" in report:
        parts = (f"{name} {show(count, 1e-9)}" for name, count in report["memory_bytes_per_rank"].items())
        console.print(f"GB on each rank: {', '.join(parts)}")
    else:
        stages = (f"{name.removesuffix('_ms')} {show(ms)}" for name, ms in report["stages"].items())
        console.print(f"Stages in ms: {', '.join(stages)}")
        console.print(
            f"{report['chunks']} chunks, {show(whole['delivery_interval_ms'])} ms apart: {show(whole['fps'])} fps"
        )
