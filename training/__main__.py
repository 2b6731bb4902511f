"""`python -m training`: train the demo model from nothing, or carry on from the checkpoints of an earlier run."""

from pathlib import Path
from typing import Annotated

import typer

from worldreel.engine.errors import InputError


def main(
    run: Annotated[Path, typer.Option(help="Holds the checkpoints and receipts, and then the model.")] = Path(
        "runs/demo"
    ),
    seed: Annotated[int, typer.Option(min=0, max=999, help="Larger seeds belong to the evaluation.")] = 0,
    length: Annotated[float, typer.Option(min=0, help="Multiplies every stage's number of steps.")] = 1.0,
    compiled: Annotated[bool, typer.Option("--compile/--no-compile", help="Needs a C++ compiler.")] = True,
    start_from: Annotated[
        Path | None, typer.Option(help="A model this trainer wrote, such as engine/demo. Only the last stage runs.")
    ] = None,
) -> None:
    """Train the demo model, on a GPU if there is one."""
    from training.recipe import make_model

    try:
        print(f"wrote {make_model(run, seed, length, compiled, start_from)}")
    except (InputError, OSError) as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    typer.run(main)
