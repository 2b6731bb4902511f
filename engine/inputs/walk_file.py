"""A walk as a file: a zip of one JSON text and NumPy arrays, which `unzip` and `numpy.load` read. It runs no code.

docs/walks.md has the format.
"""

import math
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Annotated, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from worldreel.engine.config import PresetOptions
from worldreel.engine.errors import InputError, first_problem
from worldreel.engine.files import whole_file
from worldreel.engine.inputs.camera import Intrinsics
from worldreel.engine.inputs.prompt import Prompt, check_prompt
from worldreel.engine.inputs.walk import MAX_STRIDE_BYTES, Origin, Stride, Walk
from worldreel.engine.presets import Preset
from worldreel.engine.shapes import NOISE_WORDS, TEXT_ROWS, parse_size

VERSION = 1
MAX_WALK_BYTES = 400 * 2**20  # packed or unpacked
MAX_HEADER_BYTES = 2 * MAX_STRIDE_BYTES
MAX_CHUNKS = MAX_STRIDE_BYTES // 512
MAX_MEMBERS = 16
DAMAGE = (  # what zipfile and NumPy raise at a bad file
    *(zipfile.BadZipFile, zlib.error, struct.error, tokenize.TokenError, SyntaxError, EOFError, OSError),
    *(KeyError, ValueError, TypeError, OverflowError, RuntimeError),
)


class Version(BaseModel):
    format: Literal["worldreel walk"]
    version: int


class StoredPrompt(BaseModel):
    text: str
    ids: tuple[Annotated[int, Field(ge=0)], ...] = Field(min_length=1, max_length=TEXT_ROWS, fail_fast=True)


class Header(Version):
    model_config = ConfigDict(allow_inf_nan=False)

    model: str = Field(max_length=1000)
    fingerprint: str = Field(max_length=1000)
    preset: Preset
    size: str
    seed: int = Field(ge=0, lt=2**63)
    intrinsics: tuple[Annotated[float, Field(gt=0)], Annotated[float, Field(gt=0)], float, float]
    restore_depth: int = Field(ge=1)
    frames: int = Field(ge=0)
    prompts: list[StoredPrompt] = Field(min_length=1, max_length=MAX_CHUNKS, fail_fast=True)  # the first is the start's


def save_walk(path: Path, walk: Walk, latents: bool = True) -> None:
    with whole_file(path) as partial, partial.open("wb") as file:
        write_walk(file, walk, latents)


def write_walk(file: IO[bytes], walk: Walk, latents: bool = True) -> None:
    """The same walk always gives the same bytes."""
    walk = walk.cut()
    origin, strides = walk.origin, walk.strides.values()
    if not latents and not walk.replays:
        raise InputError("this walk is so long that it has forgotten its middle, and is no use without", "latents")
    prompts = {origin.prompt.text: origin.prompt} | {stride.prompt.text: stride.prompt for stride in strides}
    numbers = {text: number for number, text in enumerate(prompts)}
    header = Header(
        format="worldreel walk",
        version=VERSION,
        **{name: getattr(origin, name) for name in ("model", "fingerprint", "preset", "seed", "restore_depth")},
        size=str(origin.size),
        intrinsics=origin.intrinsics,
        frames=walk.frames,
        prompts=[StoredPrompt(text=prompt.text, ids=prompt.ids) for prompt in prompts.values()],
    )
    kept, moves = sorted(walk.states) if latents else [], (len(strides), origin.preset.chunk_frames, 4, 4)
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:

        def add(name: str, dtype: str, shape: tuple[int, ...], pieces: Iterable) -> None:
            with archive.open(f"{name}.npy", "w") as member:
                np.lib.format.write_array_header_1_0(member, {"descr": dtype, "fortran_order": False, "shape": shape})
                for piece in pieces:
                    member.write(piece if isinstance(piece, memoryview) else np.asarray(piece, dtype).tobytes())

        with archive.open("walk.json", "w") as member:
            member.write(header.model_dump_json().encode())
        if origin.image is not None:
            add("image", "<f4", origin.image.shape, [origin.image])
        add("chunks", "<i8", moves[:1], [list(walk.strides)])
        add("prompts", "<i8", moves[:1], [[numbers[stride.prompt.text] for stride in strides]])
        add("motions", "<f8", moves, (stride.motions for stride in strides))
        add("poses", "<f8", moves, (stride.poses for stride in strides))
        states = [memoryview(walk.states[chunk]) for chunk in kept]
        add("kept", "<i8", (len(kept),), [kept])
        archive.compression = zipfile.ZIP_STORED  # the rest is noise to a compressor
        add("noise", "<u4", (len(kept), NOISE_WORDS), (state[: 4 * NOISE_WORDS] for state in states))
        add("latents", "<f4", (len(kept), *origin.latent_shape), (state[4 * NOISE_WORDS :] for state in states))


def load_walk(path: Path) -> Walk:
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}", "walk") from error
    with file:
        return read_walk(file)


def read_walk(file: IO[bytes]) -> Walk:
    """Nothing that it returns can make a rank fail."""
    if file.seek(0, 2) > MAX_WALK_BYTES:
        raise InputError(f"is over the limit of {MAX_WALK_BYTES // 2**20} MiB", "walk")
    with _blaming_the_file(), zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        if len(members) > MAX_MEMBERS or "walk.json" not in archive.namelist():
            raise InputError("is a zip file, but not a walk", "walk")
        if sum(member.file_size for member in members) > MAX_WALK_BYTES:
            raise InputError(f"unpacks to more than the limit of {MAX_WALK_BYTES // 2**20} MiB", "walk")
        _require(all(m.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members), "compression")
        with archive.open("walk.json") as member:
            text = member.read(MAX_HEADER_BYTES)
        if (version := Version.model_validate_json(text).version) > VERSION:
            raise InputError(f"has format {version}, written by a later Worldreel; upgrade to open it", "walk")
        return _read(archive, Header.model_validate_json(text))


@contextmanager
def _blaming_the_file() -> Iterator[None]:
    try:
        yield
    except DAMAGE as error:
        if isinstance(error, InputError) and error.field == "walk":
            raise
        cause = first_problem(error) if isinstance(error, ValidationError) else error
        raise InputError(f"is damaged, or is not a walk file: {str(cause)[:200]}", "walk") from None


def _read(archive: zipfile.ZipFile, header: Header) -> Walk:
    def rows(name: str, dtype: str, shape: tuple[int, ...], count: int | None) -> Iterator[bytes]:
        """One row at a time, so that nothing is allocated for what a header merely claims."""
        with archive.open(f"{name}.npy") as member:
            _require(np.lib.format.read_magic(member) == (1, 0), name)
            (length, *rest), by_column, stored = np.lib.format.read_array_header_1_0(member)
            fits = (tuple(rest), by_column, stored) == (shape, False, np.dtype(dtype))
            _require(fits and length <= MAX_CHUNKS and count in (None, length), f"{name}'s shape")
            for _ in range(length):
                row = member.read(size := math.prod(shape) * stored.itemsize)
                _require(len(row) == size and np.isfinite(np.frombuffer(row, stored)).all(), name)
                yield row
            _require(not member.read(1), name)  # reaching the end is what checks the checksum

    def array(name: str, dtype: str, shape: tuple[int, ...] = (), count: int | None = None) -> np.ndarray:
        return np.frombuffer(b"".join(rows(name, dtype, shape, count)), dtype).reshape(-1, *shape)

    size, preset = parse_size(header.size), _checked(header.preset)
    prompts = [Prompt(check_prompt(prompt.text), prompt.ids) for prompt in header.prompts]
    image = array("image", "<f4", (size.height, size.width), 3) if "image.npy" in archive.namelist() else None
    start = size, header.seed, Intrinsics(*header.intrinsics), image, prompts[0], header.restore_depth
    walk = Walk(Origin(header.model, header.fingerprint, preset, *start), header.frames or None)

    chunks, kept = array("chunks", "<i8").tolist(), array("kept", "<i8").tolist()
    numbers = array("prompts", "<i8", (), len(chunks)).tolist()
    motions, poses = (array(name, "<f8", (preset.chunk_frames, 4, 4), len(chunks)) for name in ("motions", "poses"))
    sink, rest = chunks[: preset.sink_chunks], chunks[preset.sink_chunks :]
    first = max(rest[0], len(sink)) if rest else 0
    _require(chunks == [*range(len(sink)), *range(first, first + len(rest))] and first < 2**40, "chunks")
    _require(set(kept) <= set(chunks) and all(0 <= number < len(prompts) for number in numbers), "numbering")
    noise = rows("noise", "<u4", (NOISE_WORDS,), len(kept))
    latents = rows("latents", "<f4", walk.origin.latent_shape, len(kept))
    states = {chunk: words + values for chunk, words, values in zip(kept, noise, latents, strict=True)}
    for index, chunk in enumerate(chunks):
        walk.add(Stride(motions[index], poses[index], prompts[numbers[index]]), states.get(chunk), chunk)
    _require(walk.replays or walk.restores, "latents")
    _require(walk.frames > 4 * (walk.chunks - 1) * preset.chunk_frames - 3, "frames")
    return walk


def _checked(preset: Preset) -> Preset:
    PresetOptions.checked(**{name: getattr(preset, name) for name in PresetOptions.model_fields}).over(preset)
    _require(len(preset.timesteps) == len(preset.sigmas) == len(preset.renoise) + 1 <= 64, "schedule")
    return preset


def _require(holds: object, what: str) -> None:
    if not holds:
        raise ValueError(f"bad {what}")
