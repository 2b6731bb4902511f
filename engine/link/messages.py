"""All that the front end and the ranks say to each other: JSON, with pixels in a frame of their own."""

import traceback
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.config import EngineConfig
from worldreel.engine.inputs.camera import Intrinsics
from worldreel.engine.presets import Preset
from worldreel.engine.shapes import Size

Motion = tuple[float, ...]  # one latent frame's action: a 4x4 matrix, row by row, or a flag for each key


class Load(BaseModel):
    type: Literal["load"] = "load"
    config: EngineConfig
    spec: ModelSpec | None  # None: the rank finds the model on its own machine
    fingerprint: str = ""  # of the weights that it must find there
    store: Path | None  # where local ranks meet; the others use torchrun's store
    group_id: str


class Open(BaseModel):
    """Start a stream in a slot. The image follows, as float32 [3, H, W], and then any reference images, as uint8."""

    type: Literal["open"] = "open"
    slot: int
    size: Size
    seed: int
    intrinsics: Intrinsics
    preset: Preset


class Copy(BaseModel):
    """Make a stream that has just been opened stand where another of the same walk does."""

    type: Literal["copy"] = "copy"
    slot: int
    source: int


class Park(BaseModel):
    """Keep a copy of a slot's state in host memory, until `Forget`."""

    type: Literal["park"] = "park"
    slot: int
    ticket: int


class Unpark(BaseModel):
    """As `Copy`, from a parked state, which stays."""

    type: Literal["unpark"] = "unpark"
    slot: int
    ticket: int


class Forget(BaseModel):
    type: Literal["forget"] = "forget"
    ticket: int


class Encode(BaseModel):
    """For rank 0 alone, which answers `Encoded` whenever its text encoder is done, and works on meanwhile."""

    type: Literal["encode"] = "encode"
    ticket: int
    ids: tuple[int, ...]


class SetText(BaseModel):
    """The rows of an `Encoded` follow. They are the prompt from the stream's next chunk on."""

    type: Literal["set_text"] = "set_text"
    slot: int


# A turn is `Denoise` or `Recall`, then perhaps `Decode`, perhaps `Commit`, and `Finish`, with nothing in between.


class Denoise(BaseModel):
    """Rank 0 answers `Denoised`."""

    type: Literal["denoise"] = "denoise"
    slot: int
    chunk: int
    motions: list[Motion]
    seed: int | None = None  # a new one, from this chunk on
    last: bool = False  # the stream ends with this chunk, and its slot will not be copied


class Recall(BaseModel):
    """The state that this chunk's `Denoised` once gave follows. Rank 0 answers with an empty one."""

    type: Literal["recall"] = "recall"
    slot: int
    chunk: int
    motions: list[Motion] | None  # None: it will not be committed


class Decode(BaseModel):
    """With `show`, rank 0 answers `Decoded` for each latent frame."""

    type: Literal["decode"] = "decode"
    show: bool
    upscale: int = 1  # of the frames that are shown


class Commit(BaseModel):
    type: Literal["commit"] = "commit"


class Finish(BaseModel):
    """Every rank answers `Done`."""

    type: Literal["finish"] = "finish"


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
    progress: int  # layers run, which tells a slow chunk from a hung one
    steps: int = 0  # in a hang, the rank with the fewest is the one that the others wait for


class Ready(BaseModel):
    type: Literal["ready"] = "ready"
    device: Literal["cpu", "cuda"]
    device_name: str
    attention: str
    slots: int
    load_s: float
    warm_up_s: float
    torch_version: str
    has_fp8: bool = True  # on a card without it, `fast` leaves the DiT in BF16


class Work(BaseModel, frozen=True):
    """What a chunk could not reuse. The ledger's executed FLOPs follow from it."""

    camera_frames: int
    encoded_frames: int
    text_rows: int
    new_prompt: bool
    encoded_references: int = 0


class Encoded(BaseModel):
    """The text encoder's rows follow, as float32 [tokens, width]."""

    type: Literal["encoded"] = "encoded"
    ticket: int


class Denoised(BaseModel):
    """The chunk's state follows, as a walk keeps it."""

    type: Literal["denoised"] = "denoised"
    times: dict[str, float]
    work: Work | None


class Decoded(BaseModel):
    """One latent frame's pixels follow, as uint8 [1 or 4, H, W, 3]."""

    type: Literal["decoded"] = "decoded"
    ms: float
    finite: bool
    upscale_ms: float = 0.0


class Done(BaseModel):
    type: Literal["done"] = "done"
    times: dict[str, float] = {}
    memory_bytes: int = 0
    peak_memory_bytes: int = 0
    parked_bytes: int = 0  # the host memory that `Park` would take for this turn's slot


class Failed(BaseModel):
    type: Literal["failed"] = "failed"
    reason: str
    bad_option: bool = False  # trying again cannot help
    field: str | None = None

    @classmethod
    def raised(cls, error: Exception) -> "Failed":
        traceback.print_exception(error)
        return cls(reason=f"raised {type(error).__name__}: {error}")


SlotCommand = Open | Copy | Park | Unpark | Forget | Close
Command = Load | SlotCommand | Encode | SetText | Denoise | Recall | Decode | Commit | Finish | Profile
Reply = Hello | Pulse | Ready | Encoded | Denoised | Decoded | Done | Failed
COMMANDS: TypeAdapter[Command] = TypeAdapter(Annotated[Command, Field(discriminator="type")])
REPLIES: TypeAdapter[Reply] = TypeAdapter(Annotated[Reply, Field(discriminator="type")])
