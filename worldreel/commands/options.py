"""Flags made from a settings class, so that each option is declared, documented and checked in one place."""

import functools
import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from worldreel.commands.help import VIDEO_SECTION, place_of, section_of
from worldreel.engine.config import Options, PresetOptions
from worldreel.engine.errors import InputError
from worldreel.engine.inputs.options import FILE_OPTIONS, OPTIONS, FileKind, is_scalar, traits, value_type

SERVING_ONLY = ("max_streams", "park_memory_gb", "rank_address", "rank_secret")


def typed_flags(context: typer.Context) -> set[str]:
    """Those on the command line itself, and not from a variable or a default."""
    return {name for name in context.params if getattr(context.get_parameter_source(name), "name", 0) == "COMMANDLINE"}


def refuse(names: set[str], reason: str) -> None:
    if names:
        raise InputError(reason, flag_name(min(names)))


def with_options(settings: type[Options], without: Collection[str] = ()) -> Callable[[Callable], Callable]:
    """Give a command a flag and a WORLDREEL_* variable for each field. Its first argument receives the settings."""
    fields = {name: field for name, field in settings.model_fields.items() if name not in without}

    def decorate(command: Callable) -> Callable:
        @functools.wraps(command)
        def run(**values: Any) -> Any:
            return command(settings.checked(**{name: values.pop(name) for name in fields}), **values)

        own = list(inspect.signature(command).parameters.values())[1:]
        flags = [_flag(name, field, section_of(name), f"WORLDREEL_{name.upper()}") for name, field in fields.items()]
        flags.sort(key=lambda flag: place_of(flag.name))
        return _with_parameters(run, [*own, *flags])

    return decorate


def with_request_flags(command: Callable) -> Callable:
    """Give a command a flag for each request option, which it receives through its `**` parameter.

    The preset's options are left to `with_options`, since the command's engine takes them too.
    """
    own = [p for p in inspect.signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
    names = [name for name in OPTIONS if name not in PresetOptions.model_fields]
    return _with_parameters(command, [*own, *(_flag(name, OPTIONS[name], VIDEO_SECTION) for name in names)])


def flag_name(name: str) -> str:
    """With underscores, as errors name it."""
    return (traits(OPTIONS[name]).flag or name) if name in OPTIONS else name


def _flag(name: str, field: FieldInfo, section: str, variable: str | None = None) -> inspect.Parameter:
    """Values are only converted here. The settings class checks them, so that every interface refuses the same."""
    kind = value_type(field)
    choices = get_args(kind) if get_origin(kind) is Literal else ()
    if choices:
        kind = type(choices[0])
    elif FILE_OPTIONS.get(name) not in (None, FileKind.IMAGES):
        kind = Path
    elif kind is not Path and not is_scalar(field):
        kind = list[str]  # the flag may be repeated
    dashed = flag_name(name).replace("_", "-")
    option = typer.Option(
        field.default,
        f"--{dashed}/--no-{dashed}" if field.default is True else f"--{dashed}",
        help=f"{field.description} May be repeated." if kind == list[str] else field.description,
        rich_help_panel=section,
        envvar=variable,
        show_envvar=False,
        show_default=field.default != "",
        metavar="|".join(map(str, choices)) or ("<str>" if kind == list[str] else None),
    )
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=kind)


def _with_parameters(command: Callable, parameters: list[inspect.Parameter]) -> Callable:
    """Typer reads a command's flags from its signature."""
    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    command.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command
