"""All that the front end and the ranks say to each other: JSON, with pixels in a frame of their own."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.config import EngineConfig
from worldreel.engine.inputs.camera import Intrinsics
from worldreel.engine.shapes import Size

Motion = tuple[float, ...]  # a 4x4 matrix, row by row


class Load(BaseModel):
    type: Literal["load"] = "load"
    config: EngineConfig
    spec: ModelSpec | None  # None: the rank finds the model on its own machine
    store: Path | None  # where local ranks meet; the others use torchrun's store
    group_id: str


class Open(BaseModel):
    """Start a stream in a slot. The image follows, as float32 [3, H, W]."""

    type: Literal["open"] = "open"
    slot: int
    size: Size
    seed: int
    intrinsics: Intrinsics


class Step(BaseModel):
    """Make a stream's next chunk. Rank 0 answers `Decoded`, and then every rank `Done`."""

    type: Literal["step"] = "step"
    slot: int
    motions: list[Motion]
    prompt: str | None = None


class Close(BaseModel):
    type: Literal["close"] = "close"
    slot: int


class Profile(BaseModel):
    """Start the profiler, or stop it and write `rank<N>.json` into a folder. Every rank answers `Done`."""

    type: Literal["profile"] = "profile"
    write_to: Path | None = None


class Hello(BaseModel):
    type: Literal["hello"] = "hello"
    ranks: int


class Pulse(BaseModel):
    type: Literal["pulse"] = "pulse"
    progress: int
    waiting: bool = False  # for another rank or for a command, so that a hang is not its doing


class Ready(BaseModel):
    type: Literal["ready"] = "ready"
    device: Literal["cpu", "cuda"]
    device_name: str
    attention: str
    slots: int
    load_s: float
    warm_up_s: float
    torch_version: str


class Work(BaseModel, frozen=True):
    """What a chunk could not reuse. The ledger's executed FLOPs follow from it."""

    camera_frames: int
    encoded_frames: int
    text_rows: int
    new_prompt: bool


class Decoded(BaseModel):
    """The frames follow, as uint8 [frames, H, W, 3]."""

    type: Literal["decoded"] = "decoded"
    frames: int
    finite: bool
    times: dict[str, float]
    work: Work


class Done(BaseModel):
    type: Literal["done"] = "done"
    times: dict[str, float] = {}
    memory_bytes: int = 0
    peak_memory_bytes: int = 0


class Failed(BaseModel):
    type: Literal["failed"] = "failed"
    reason: str
    bad_option: bool = False  # trying again cannot help
    field: str | None = None


Command = Load | Open | Step | Close | Profile
Reply = Hello | Pulse | Ready | Decoded | Done | Failed
COMMANDS: TypeAdapter[Command] = TypeAdapter(Annotated[Command, Field(discriminator="type")])
REPLIES: TypeAdapter[Reply] = TypeAdapter(Annotated[Reply, Field(discriminator="type")])
