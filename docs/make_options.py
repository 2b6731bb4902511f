"""Prints docs/options.md from the options' declarations, so that the page and `--help` cannot differ.

python docs/make_options.py > docs/options.md
"""

import re
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from worldreel.commands.help import place_of, section_of
from worldreel.engine.config import EngineConfig
from worldreel.server.config import ServerConfig

INTRODUCTION = """# Options

<!-- Made by docs/make_options.py. Edit engine/config.py or server/config.py instead. -->

These are the flags of `worldreel serve`. Each is also a variable: `--max-queue` is `WORLDREEL_MAX_QUEUE`. Give secrets
as variables, since other users can read a command line. Turn a switch off with `--no-`, as in `--no-overlap`.

Those marked *engine* are also keywords of `worldreel.Engine`, such as `max_streams=2`. A number in brackets is the
usual value, which the [model's preset](models.md#presets) decides."""


def default_of(name: str, field: FieldInfo) -> str:
    if name == "data_dir":  # the value itself has this machine's home in it
        return "`~/.local/share/worldreel`"
    if isinstance(field.default, bool):
        return "on" if field.default else "off"
    return "" if field.default in (None, "") else f"`{field.default}`"


def row(name: str, field: FieldInfo) -> str:
    meaning = re.sub(r"--[a-z-]+|\w+://\S*[^\s,]", r"`\g<0>`", field.description or "")
    if get_origin(field.annotation) is Literal:
        meaning += f" One of {', '.join(f'`{choice}`' for choice in get_args(field.annotation))}."
    scope = "engine" if name in EngineConfig.model_fields else ""
    return f"| `--{name.replace('_', '-')}` | {default_of(name, field)} | {meaning} | {scope} |"


def main() -> None:
    print(INTRODUCTION)
    current = None
    for name in sorted(ServerConfig.model_fields, key=place_of):
        if section_of(name) != current:
            current = section_of(name)
            print(f"\n## {current}\n\n| Flag | Default | Meaning | |\n|---|---|---|---|")
        print(row(name, ServerConfig.model_fields[name]))


if __name__ == "__main__":
    main()
