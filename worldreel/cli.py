"""The `worldreel` command."""

import sys

import typer

from engine.errors import GenerationError, InputError

app = typer.Typer(help="Stream generated video in real time.", no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def root() -> None:
    pass


def main() -> None:
    try:
        app(prog_name="worldreel")
    except (InputError, GenerationError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
