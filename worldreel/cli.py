"""The `worldreel` command."""

import logging
import sys
from importlib import metadata
from typing import Annotated

import typer

from worldreel.commands import bench, doctor, generate, latents, ledger, rank, serve, weights
from worldreel.commands.help import SectionedCommand
from worldreel.engine.errors import GenerationError, InputError

app = typer.Typer(
    help="Stream generated video in real time.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (serve.serve, generate.generate, ledger.ledger, bench.bench, doctor.doctor, rank.rank):
    app.command(cls=SectionedCommand)(command)
app.add_typer(weights.app, name="weights")
app.add_typer(latents.app, name="latents")


def show_version(asked: bool) -> None:
    if asked:
        print(f"worldreel {metadata.version('worldreel')}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[bool, typer.Option("--version", callback=show_version, help="Show the version.")] = False,
) -> None:
    pass


def main() -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("worldreel").setLevel(logging.INFO)
    try:
        app(prog_name="worldreel")
    except (InputError, GenerationError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except MemoryError:
        sys.exit("error: this process ran out of memory")
