"""A walk file's `walk.json`: its fields, their ranges, and a way to read it in bounded time and memory."""

import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator
from pydantic_core import from_json

from worldreel.engine.config import PresetOptions
from worldreel.engine.errors import InputError
from worldreel.engine.inputs.prompt import MAX_PROMPT_CHARACTERS, check_prompt
from worldreel.engine.inputs.walk import MAX_INPUT_BYTES
from worldreel.engine.presets import Preset
from worldreel.engine.shapes import TEXT_ROWS, WAN21_LATENTS, WAN22_LATENTS, LatentFormat

VERSION = 2
# Version 2 added these fields for ABot-World, and `seeds.npy`. A walk that needs none of them is written as version 1,
# which more releases read.
SINCE_VERSION_2: dict[str, Any] = {"latents": True, "keys_only": True, "preset": {"reference_tokens"}}
MAX_HEADER_BYTES = 2 * MAX_INPUT_BYTES
MAX_CHUNKS = MAX_INPUT_BYTES // 512
MAX_STEPS = 64

# A walk keeps only so many prompts, so no header that we wrote has more than these.
_MAX_TOKENS = 5 * MAX_CHUNKS  # strings, arrays and objects, of which a prompt has five
_MAX_VALUES = MAX_INPUT_BYTES // 32
_MAX_CHARACTERS = MAX_INPUT_BYTES // 2
# The text up to the next token, and that token: a string of about a prompt's length at most, the start of an array or
# object, or the quote that opens a longer string.
_STRING = rb'"(?:[^"\\]{1,65536}+|\\.){0,%d}+"' % (4 * MAX_PROMPT_CHARACTERS)
_TOKEN = re.compile(rb'([^"\[{]{0,65536}+)(%s|[\[{"])?' % _STRING)

# These ranges hold every lens that a request can have, and keep the rays finite in float32.
FocalLength = Annotated[float, Field(ge=1e-12, le=1e24)]
Centre = Annotated[float, Field(ge=-1e24, le=1e24)]


class Version(BaseModel):
    format: Literal["worldreel walk"]
    version: int


class StoredPrompt(BaseModel):
    text: str = Field(max_length=MAX_PROMPT_CHARACTERS)
    ids: tuple[Annotated[int, Field(ge=0)], ...] = Field(min_length=1, max_length=TEXT_ROWS, fail_fast=True)


class Header(Version):
    model_config = ConfigDict(allow_inf_nan=False)

    model: str = Field(max_length=1000)
    fingerprint: str = Field(max_length=1000)
    preset: Preset
    size: str = Field(max_length=100)
    seed: int = Field(ge=0, lt=2**63)
    intrinsics: tuple[FocalLength, FocalLength, Centre, Centre]
    restore_depth: int = Field(ge=1, le=MAX_CHUNKS)
    frames: int = Field(ge=0, lt=2**63)
    prompts: list[StoredPrompt] = Field(min_length=1, max_length=MAX_CHUNKS, fail_fast=True)  # the first is the start's
    latents: LatentFormat = WAN21_LATENTS
    keys_only: bool = False  # `motions.npy` holds a flag for each key

    def text(self) -> str:
        return self.model_dump_json(exclude=SINCE_VERSION_2 if self.version == 1 else None)

    @field_validator("preset", mode="before")
    @classmethod
    def _short_schedule(cls, preset: Any) -> Any:
        """Pydantic would otherwise make an error for each bad item of a long list."""
        values = preset.values() if isinstance(preset, dict) else ()
        if any(isinstance(value, list) and len(value) > MAX_STEPS for value in values):
            raise ValueError(f"a schedule has at most {MAX_STEPS} steps")
        return preset


def read_header(text: bytes) -> Header:
    """Raises a `ValueError` for anything that no request could have led to."""
    _check_size(text)
    document = from_json(text)
    if (version := Version.model_validate(document).version) > VERSION:
        raise InputError(f"has format {version!s:.20}, written by a later Worldreel; upgrade to open it", "walk")
    header = Header.model_validate(document)
    if sum(len(prompt.text) for prompt in header.prompts) > _MAX_CHARACTERS:
        raise ValueError("its prompts are longer than a walk keeps")
    for prompt in header.prompts:
        check_prompt(prompt.text)
    if header.latents not in (WAN21_LATENTS, WAN22_LATENTS):
        raise ValueError("its latents are of no known VAE")
    _check_preset(header.preset)
    return header


def _check_size(text: bytes) -> None:
    """Count the values before any is built, since each takes many times the memory of its text."""
    values = 0
    for count, found in enumerate(_TOKEN.finditer(text)):
        values += found[1].count(b",")
        if values > _MAX_VALUES:
            raise ValueError("walk.json has more values than a walk keeps")
        if count > _MAX_TOKENS:
            raise ValueError("walk.json has more strings, arrays and objects than a walk keeps")
        if found[2] == b'"':
            raise ValueError("walk.json has a string that does not end, or is longer than a prompt")


def _check_preset(preset: Preset) -> None:
    PresetOptions.checked(**{name: getattr(preset, name) for name in PresetOptions.model_fields}).over(preset)
    if not len(preset.timesteps) == len(preset.sigmas) == len(preset.renoise) + 1:
        raise ValueError("the lists of its schedule do not match in length")
    levels = (*(timestep / 1000 for timestep in preset.timesteps), *preset.sigmas, *preset.renoise, *preset.points)
    if not all(0 <= round(level, 6) <= 1 for level in levels):
        raise ValueError("its schedule has a noise level outside 0 to 1")
