"""`worldreel ledger`: a run's steady state, or a prediction of one."""

import json
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from worldreel.commands.options import SERVING_ONLY, with_options
from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.config import EngineConfig
from worldreel.engine.errors import InputError
from worldreel.engine.ledger.report import TOTAL, predicted_report, steady_report
from worldreel.engine.ledger.store import FILE, Ledger
from worldreel.engine.shapes import parse_size

RUNNING_ONLY = ("attention", "eager", "max_size", "peak_tflops", "ledger_rows", "hang_timeout")


@with_options(EngineConfig, without=SERVING_ONLY + RUNNING_ONLY)
def ledger(
    config: EngineConfig,
    context: typer.Context,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    predict: Annotated[bool, typer.Option("--predict", help="FLOPs and memory from shapes alone.")] = False,
    size: Annotated[str | None, typer.Option(help="WIDTHxHEIGHT to report on, or to predict for.")] = None,
    run: Annotated[str | None, typer.Option(help="A run's id. By default, the latest.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Also draw the run's chunks into this .png, .svg or .pdf.")] = None,
) -> None:
    """Report FLOPs, times and MFU for the steady state of a run."""
    chosen = None if size is None else parse_size(size)
    if predict:
        if run or plot:
            raise InputError("needs a measured run, so it does not go with --predict", "run" if run else "plot")
        report = predicted_report(find_model(config, weights=False), config, chosen or config.largest)
    else:
        for name in EngineConfig.model_fields.keys() - {"data_dir"}:
            if getattr(context.get_parameter_source(name), "name", None) == "COMMANDLINE":
                raise InputError("goes with --predict; a stored run has its own", name)
        if not (config.home / FILE).exists():
            raise InputError(f"{config.home} has no ledger yet", "data_dir")
        with closing(Ledger(config.home)) as store:
            described = store.run(run)
            if described is None:
                raise InputError(f"the ledger in {config.home} has no {f'run {run}' if run else 'chunks yet'}")
            wanted = None if chosen is None else str(chosen)
            report = steady_report(described, store.run_rows(described["id"], True, wanted))
            if plot is not None:
                from worldreel.tools.plot import draw_run

                draw_run(described, store.run_rows(described["id"], size=wanted), plot)
    if as_json:
        print(json.dumps(report, indent=1))
    else:
        print_report(report)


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
