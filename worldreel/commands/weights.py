"""`worldreel weights`: look inside a checkpoint, and copy part of it out."""

import json
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from worldreel.engine.checkpoints.files import Checkpoint, StoredTensor

app = typer.Typer(help="Inspect checkpoints and extract tensors. No code in them is run.", no_args_is_help=True)

File = Annotated[
    str,
    typer.Argument(
        metavar="FILE",
        help="A .ckpt, .pt, .pth or .safetensors file, a shard index, a URL, or whatever --model takes.",
    ),
]
Prefix = Annotated[str, typer.Option(help="Only the tensors whose dotted names start with this.")]


@app.command()
def inspect(
    file: File,
    prefix: Prefix = "",
    as_json: Annotated[bool, typer.Option("--json", help="Print an index of the tensors, with file offsets.")] = False,
) -> None:
    """List a checkpoint without reading its tensors."""
    from worldreel.tools.weights import describe
    from worldreel.tools.weights.opening import open_weights

    selection = open_weights(file).select(prefix)
    if as_json:
        print(json.dumps(describe.index(selection), indent=2))
    else:
        print_tree(selection)


@app.command()
def extract(
    file: File,
    out: Annotated[Path, typer.Option(help="The .safetensors file to write.")],
    prefix: Prefix = "",
    dtype: Annotated[
        str | None, typer.Option(help="Convert floating-point tensors to bfloat16, float16 or float32.")
    ] = None,
) -> None:
    """Copy tensors into a safetensors file. The prefix is removed from their names."""
    from rich.console import Console
    from rich.filesize import decimal
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

    from worldreel.tools.weights.extract import extract as write
    from worldreel.tools.weights.opening import open_weights

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # exiting removes the partial file
    selection = open_weights(file).select(prefix)
    columns = BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as progress:
        task = progress.add_task("", total=sum(tensor.nbytes for tensor in selection.tensors.values()))
        size = write(selection, out, dtype, lambda done: progress.advance(task, done))
    checked = "CRC-32 checked" if selection.checksums else "the input has no checksums"
    print(f"Wrote {count(len(selection.tensors))} to {out} ({decimal(size)}; {checked})")


def print_tree(selection: "Checkpoint") -> None:
    from worldreel.engine.checkpoints.recognise import recognise
    from worldreel.tools.weights.describe import tree

    tensors = list(selection.tensors.values())
    size, what = summary(tensors)
    print(f"{selection.name}: {what}, {sum(tensor.numel for tensor in tensors):,} values, {size}")
    for prefix, model in recognise(selection).items():
        print(f"Model: {model}" + (f", under {printable(prefix)}" if prefix else ""))
    rows = [("  " * depth + printable(label), *summary(group)) for depth, label, group in tree(selection.tensors)]
    width = max((len(label) for label, _, _ in rows), default=0)
    print()
    for label, size, what in rows:
        print(f"{label:<{width}}  {size:>10}  {what}")
    for name, why in selection.unreadable.items():
        print(f"Cannot read {printable(name)}: {why}")
    if selection.foreign:
        print(f"\nObjects passed over: {', '.join(map(printable, sorted(selection.foreign)))}")


def summary(tensors: "list[StoredTensor]") -> tuple[str, str]:
    from rich.filesize import decimal

    dtypes = ", ".join(sorted({tensor.dtype for tensor in tensors}))
    what = f"{list(tensors[0].shape)} {dtypes}" if len(tensors) == 1 else f"{count(len(tensors))} ({dtypes})"
    return decimal(sum(tensor.nbytes for tensor in tensors)), what


def count(tensors: int) -> str:
    return f"{tensors:,} tensor" + "s" * (tensors != 1)


def printable(name: str) -> str:
    """Names come from the file, and must not steer the terminal."""
    return name if name.isprintable() else repr(name)
