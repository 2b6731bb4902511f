"""`worldreel bench`: a timing receipt."""

from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from worldreel.commands.options import SERVING_ONLY, refuse, typed_flags, with_options
from worldreel.engine.config import EngineConfig
from worldreel.engine.driver.local import LocalEngine
from worldreel.engine.errors import InputError
from worldreel.engine.inputs.options import MAX_SEED
from worldreel.engine.inputs.request import default_size
from worldreel.engine.inputs.timing import DEFAULT_FPS
from worldreel.engine.shapes import parse_size
from worldreel.server.video.live import make_encoder
from worldreel.tools.bench.compare import compare as compare_receipts
from worldreel.tools.bench.compare import flatten
from worldreel.tools.bench.local import LocalBench
from worldreel.tools.bench.receipt import RECEIPT_FILE, ROWS_FILE, Rows, read_receipt, write_receipt


@with_options(EngineConfig, without=(*SERVING_ONLY, "max_size"))
def bench(
    config: EngineConfig,
    context: typer.Context,
    out: Annotated[Path, typer.Option(help=f"A folder for {RECEIPT_FILE} and {ROWS_FILE}.")] = Path("receipt"),
    size: Annotated[str | None, typer.Option(help="WIDTHxHEIGHT. By default, the model's own.")] = None,
    chunks: Annotated[int, typer.Option(min=1, max=10_000, help="Steady chunks to measure, after warm-up.")] = 20,
    seed: Annotated[int, typer.Option(min=0, max=MAX_SEED, help="Of the stream's noise.")] = 0,
    held_keys: Annotated[bool, typer.Option("--held-keys", help="Hold one key, so camera work is reused.")] = False,
    format: Annotated[str, typer.Option(help="What the frames are encoded to: m4s, jpeg or raw.")] = "jpeg",
    trace: Annotated[bool, typer.Option("--trace", help="Profile two more chunks, for GPU-busy time.")] = False,
    url: Annotated[str | None, typer.Option(help="Measure this running server, as its client.")] = None,
    api_key: Annotated[str | None, typer.Option(envvar="WORLDREEL_API_KEY", help="For --url.")] = None,
    compare: Annotated[tuple[Path, Path] | None, typer.Option(help="Compare two receipts, and run nothing.")] = None,
) -> None:
    """Time steady chunks, and write a receipt. The rows that it follows from are kept beside it."""
    given = typed_flags(context)
    if compare is not None:
        refuse(given - {"compare"}, "does not go with --compare")
        print_comparison(*(read_receipt(path.expanduser()) for path in compare))
        return
    if url is None:
        refuse(given & {"api_key"}, "goes with --url")
    else:
        refuse(given & {*EngineConfig.model_fields, "trace"}, "does not go with --url: the server has its own ranks")
    chosen, out = None if size is None else parse_size(size), out.expanduser()
    if (out / RECEIPT_FILE).exists():
        raise InputError(f"{out} already holds a receipt; name another folder", "out")

    rows: Rows
    if url is not None:
        from worldreel.tools.bench.remote import measure_server

        run, rows = measure_server(url, api_key, chosen, seed, chunks, held_keys, format)
    else:
        sized = config if chosen is None else config.model_copy(update={"max_size": str(chosen)})
        with closing(LocalEngine(sized)) as engine:
            chosen = chosen or default_size(engine.spec, engine.largest, None)
            engine.spec.check_size(chosen)
            engine.manager.config = engine.config.model_copy(update={"max_size": str(chosen)})  # the size to warm up
            if held_keys and engine.spec.dit.input == "none":
                raise InputError(f"{engine.spec.name} has no camera control", "held_keys")
            encoder = make_encoder(format, *chosen, DEFAULT_FPS)
            out.mkdir(parents=True, exist_ok=True)
            stream = LocalBench(engine, chosen, seed, encoder.encode)
            rows = stream.warm_up(held_keys) + stream.chunks(chunks, held_keys)
            if trace:
                rows += stream.trace(held_keys, out / "trace")
            run = stream.run.describe()
    workload = {"size": rows[0]["size"], "seed": seed, "held_keys": held_keys, "format": format, "served": bool(url)}
    print_receipt(write_receipt(out, run, workload, rows))
    print(f"Wrote {out / RECEIPT_FILE} and {out / ROWS_FILE}")


def show(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3g}"
    return "-" if value is None else str(value)


def print_receipt(receipt: dict[str, Any]) -> None:
    console, run, figures = Console(markup=False, highlight=False, emoji=False), receipt["run"], receipt["figures"]
    size = receipt["workload"]["size"]
    console.print(f"{run['model']} at {size} on {run['ranks']} x {run['device_name']}, {run['precision']}")
    table = Table("ms", "mean", "p50", "p90", "p99")
    for name, times in figures["ms"].items():
        if times is not None:
            table.add_row(name, *map(show, times.values()))
    console.print(table)
    for group, values in figures.items():
        if group != "ms" and values is not None:
            leaves = (f"{name} {show(value)}".lstrip() for name, value in flatten(values).items())
            console.print(f"{group}: {', '.join(leaves)}")


def print_comparison(first: dict[str, Any], second: dict[str, Any]) -> None:
    differences, figures = compare_receipts(first, second)
    console, table = Console(markup=False, highlight=False, emoji=False), Table("Figure", "First", "Second", "Ratio")
    for pair in figures:
        table.add_row(pair.name, show(pair.first), show(pair.second), show(pair.ratio))
    console.print(table)
    for pair in differences:
        console.print(f"{pair.name} differs: {show(pair.first)}, then {show(pair.second)}")
