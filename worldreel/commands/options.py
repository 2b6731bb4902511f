"""Flags made from a settings class, so that each option is declared, documented and checked in one place."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any, Literal, get_args, get_origin

import typer

from worldreel.engine.config import Options
from worldreel.engine.errors import InputError

SERVING_ONLY = ("max_streams", "rank_address", "rank_secret")


def typed_flags(context: typer.Context) -> set[str]:
    """Those on the command line itself, and not from a variable or a default."""
    return {name for name in context.params if getattr(context.get_parameter_source(name), "name", 0) == "COMMANDLINE"}


def refuse(names: set[str], reason: str) -> None:
    if names:
        raise InputError(reason, min(names))


def with_options(settings: type[Options], without: Collection[str] = ()) -> Callable[[Callable], Callable]:
    """Give a command a flag and a WORLDREEL_* variable for each field. Its first argument receives the settings."""
    fields = {name: field for name, field in settings.model_fields.items() if name not in without}

    def decorate(command: Callable) -> Callable:
        @functools.wraps(command)
        def run(**values: Any) -> Any:
            return command(settings.checked(**{name: values.pop(name) for name in fields}), **values)

        parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in inspect.signature(command).parameters.values()][1:]
        for name, field in fields.items():
            choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
            flag = typer.Option(
                field.default,
                *[f"--{name.replace('_', '-')}"] * (field.default is not True),
                help=field.description,
                envvar=f"WORLDREEL_{name.upper()}",
                metavar="|".join(choices) or None,
            )
            kind = inspect.Parameter.KEYWORD_ONLY
            parameters.append(
                inspect.Parameter(name, kind, default=flag, annotation=str if choices else field.annotation)
            )
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate
