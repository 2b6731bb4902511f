"""A request's options, each declared once.

A field of `RequestOptions` is also a keyword of `Engine` and `Client`, a flag of `worldreel generate`, a field of the
HTTP and WebSocket APIs and of their OpenAPI schema, a field of a batch's line, and a part of the stored request. The
code that acts on it reads `request.options`.
"""

from dataclasses import dataclass
from enum import Enum, auto
from types import NoneType, UnionType
from typing import Any, Literal, Self, Union, get_args, get_origin

import numpy as np
from pydantic import ConfigDict, Field, ValidationError, field_validator
from pydantic.fields import FieldInfo

from worldreel.engine.checkpoints.upscaler import FACTORS
from worldreel.engine.config import PresetOptions
from worldreel.engine.errors import InputError, first_problem
from worldreel.engine.inputs.framing import Fit
from worldreel.engine.inputs.keys import parse_entry
from worldreel.engine.inputs.prompt import check_prompt
from worldreel.engine.inputs.timing import DEFAULT_FPS, MAX_FPS, MAX_SECONDS, parse_prompts
from worldreel.engine.inputs.trajectory import Trajectory
from worldreel.engine.inputs.walk import Walk
from worldreel.engine.shapes import parse_size

MAX_SEED = 2**63 - 1
MAX_SPEED = 10
REFERENCE_VIEWS = 5


class FileKind(Enum):
    """An option of one of these kinds is given as a file: a path, an upload or an id, depending on the interface."""

    IMAGE = auto()  # uint8 (H, W, 3)
    IMAGES = auto()  # or "none", which every interface passes on as it is
    TRAJECTORY = auto()
    WALK = auto()


# An option's type says which kind of file it is.
_FILE_TYPES: dict[Any, FileKind] = {
    np.ndarray: FileKind.IMAGE,
    list[np.ndarray]: FileKind.IMAGES,
    Trajectory: FileKind.TRAJECTORY,
    Walk: FileKind.WALK,
}


@dataclass(frozen=True)
class Traits:
    """What an option's type, default and limits do not say about it."""

    forks_inherit: bool = False
    flag: str | None = None
    refusal: str | None = None


def option(
    description: str,
    *,
    forks_inherit: bool,
    default: Any = None,
    wire_name: str | None = None,
    flag: str | None = None,
    refusal: str | None = None,
    **limits: Any,
) -> Any:
    """Declare a request option.

    `forks_inherit` says whether a stream's fork gets the same value. It is false for what the walk itself remembers,
    such as the size, and for what scripts only this request's frames, such as the length. `wire_name` and `flag` are
    its names in the APIs and on the command line, where those differ from the keyword. `limits` are pydantic's, and
    `refusal` is what a value outside them is told.
    """
    field = Field(default, description=description, serialization_alias=wire_name, **limits)
    field.metadata.append(Traits(forks_inherit, flag, refusal))
    return field


class RequestOptions(PresetOptions):
    """What a clip or a stream is asked to be, checked as far as that needs no model. Files have been read already."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    prompt: str | None = option("What the video shows.", forks_inherit=False)
    prompts: list[tuple[float, str]] | None = option(
        'Later prompts, each with its time, such as "5s:night".', forks_inherit=False, flag="prompt_at"
    )
    image: np.ndarray | None = option("The picture that the video starts from.", forks_inherit=False)
    fit: Fit | None = option(
        "How the picture fills the video. Unless given, LingBot-World stretches it and ABot-World crops it.",
        forks_inherit=False,
        refusal=f"must be one of {', '.join(get_args(Fit))}",
    )
    references: list[np.ndarray] | Literal["none"] | None = option(
        'For ABot-World, five pictures of a character: head, left, right, front and back. Or "none".',
        forks_inherit=False,
    )
    size: str | None = option("WIDTHxHEIGHT, in multiples of 16, or of 32 for ABot-World.", forks_inherit=False)
    upscale: int = option(
        "Makes each side of the frames 2 or 4 times as long as the size says. It needs an upscaler.",
        forks_inherit=True,
        default=1,
        ge=min(FACTORS),
        le=max(FACTORS),
        refusal="must be 1, 2 or 4",
    )
    frames: int | None = option(
        "The length in video frames. A clip has as many as its camera input, or else 81.",
        forks_inherit=False,
        wire_name="num_frames",
        ge=1,
        refusal="must be at least 1",
    )
    seconds: float | None = option(
        "The length in seconds, unless it is given in frames.",
        forks_inherit=False,
        gt=0,
        le=MAX_SECONDS,
        refusal=f"must be above 0 and at most {MAX_SECONDS:,}",
    )
    fps: int = option(
        "The playback rate, by which all seconds count.",
        forks_inherit=True,
        default=DEFAULT_FPS,
        ge=1,
        le=MAX_FPS,
        refusal=f"must be from 1 to {MAX_FPS}",
    )
    seed: int | None = option(
        "The seed of the noise. It is random unless given. With a walk, it gives the walk another future.",
        forks_inherit=False,
        ge=0,
        le=MAX_SEED,
        refusal=f"must be between 0 and {MAX_SEED}",
    )
    actions: str | None = option('A script of camera keys, such as "w*6,l:0.5*2s,-*3".', forks_inherit=False)
    trajectory: Trajectory | None = option(
        "A camera path: .npy poses, or the files of COLMAP, nerfstudio, TUM and others.", forks_inherit=False
    )
    speed: float | None = option(
        "Multiplies how far the camera travels (1).",
        forks_inherit=True,
        gt=0,
        le=MAX_SPEED,
        refusal=f"must be above 0 and at most {MAX_SPEED}",
    )
    scale: float | None = option(
        "Key steps for each unit of the camera path. Unless given, its largest step is 1.",
        forks_inherit=False,
        ge=0,
        refusal="must be a number of key steps for each unit of the path, 0 or more",
    )
    fov: float | None = option("The horizontal field of view, from 5 to 170 degrees.", forks_inherit=False)
    walk: Walk | None = option(
        "A saved walk to go on from. Any length or camera input is added to it.", forks_inherit=False
    )
    replay: Walk | None = option(
        "A saved walk whose inputs are made again, with the model and the options given now.", forks_inherit=False
    )
    at: int | None = option("How many of the walk's chunks to keep.", forks_inherit=False, ge=0)

    @classmethod
    def checked(cls, **values: Any) -> Self:
        """None is the same as leaving an option out."""
        try:
            return cls(**{name: value for name, value in values.items() if value is not None})
        except ValidationError as error:
            raise cls._in_own_words(first_problem(error)) from None

    @classmethod
    def _in_own_words(cls, problem: InputError) -> InputError:
        field = cls.model_fields.get(problem.field or "")
        if field is not None and (refusal := traits(field).refusal):
            return InputError(refusal, problem.field)
        return problem

    @property
    def moves_camera(self) -> bool:
        return self.actions is not None or self.trajectory is not None

    def without_files(self) -> Self:
        return self.model_copy(update=dict.fromkeys(FILE_OPTIONS))

    def for_fork(self) -> Self:
        return self.checked(**{name: getattr(self, name) for name in FORK_OPTIONS})

    def given(self) -> dict[str, Any]:
        """The options that are no files and differ from their defaults, as JSON values."""
        return self.model_dump(mode="json", exclude=set(FILE_OPTIONS), exclude_defaults=True)

    @field_validator("prompt")
    @classmethod
    def _check_prompt(cls, text: str) -> str:
        return check_prompt(text)

    @field_validator("prompts", mode="before")
    @classmethod
    def _parse_prompts(cls, value: Any) -> list[tuple[float, str]] | None:
        return parse_prompts(value) or None

    @field_validator("references")
    @classmethod
    def _check_references(cls, pictures: list[np.ndarray] | str) -> list[np.ndarray] | str:
        if isinstance(pictures, list) and len(pictures) != REFERENCE_VIEWS:
            views = "head, left, right, front and back"
            raise InputError(f"must be {REFERENCE_VIEWS} pictures ({views}), not {len(pictures)}", "references")
        return pictures

    @field_validator("size", mode="before")
    @classmethod
    def _size_as_text(cls, value: Any) -> str:
        return str(parse_size(value))

    @field_validator("upscale")
    @classmethod
    def _check_upscale(cls, factor: int) -> int:
        if factor not in FACTORS:
            raise ValueError(factor)  # the field's refusal has the words
        return factor

    @field_validator("actions", mode="before")
    @classmethod
    def _actions_as_script(cls, value: Any) -> str | None:
        """Python may also give the keys of each latent frame, such as ["", "w", "wl"]."""
        if isinstance(value, str):
            return value
        return ",".join(parse_entry(entry, "actions") or "-" for entry in value) or None


def traits(field: FieldInfo) -> Traits:
    return next((item for item in field.metadata if isinstance(item, Traits)), Traits())


def value_type(field: FieldInfo) -> Any:
    """A field's type when it is given: `int` for `int | None`."""
    if get_origin(field.annotation) not in (Union, UnionType):
        return field.annotation
    types = [member for member in get_args(field.annotation) if member is not NoneType]
    return types[0] if len(types) == 1 else field.annotation


def is_scalar(field: FieldInfo) -> bool:
    """Whether one flag or one form field can hold it as it is."""
    return value_type(field) in (bool, int, float, str) or get_origin(value_type(field)) is Literal


def _file_kind(field: FieldInfo) -> FileKind | None:
    return next((kind for member, kind in _FILE_TYPES.items() if member in get_args(field.annotation)), None)


def file_options(kind: FileKind) -> list[str]:
    return [name for name, own in FILE_OPTIONS.items() if own is kind]


OPTIONS = RequestOptions.model_fields
WIRE_NAMES = {name: field.serialization_alias or name for name, field in OPTIONS.items()}
FILE_OPTIONS = {name: kind for name, field in OPTIONS.items() if (kind := _file_kind(field))}
FORK_OPTIONS = [name for name, field in OPTIONS.items() if traits(field).forks_inherit]
