"""A walk as a file: a zip of one JSON text and NumPy arrays, which `unzip` and `numpy.load` read. It runs no code.

docs/walks.md has the format.
"""

import math
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from pydantic import ValidationError

from worldreel.engine.errors import InputError, first_problem, is_our_trouble
from worldreel.engine.files import whole_file
from worldreel.engine.inputs.archives import PIECE_BYTES, open_zip, pieces, read_npy_header
from worldreel.engine.inputs.camera import MAX_COORDINATE, Intrinsics, is_rigid
from worldreel.engine.inputs.prompt import Prompt
from worldreel.engine.inputs.walk import MAX_INPUT_BYTES, ChunkInputs, Origin, Walk
from worldreel.engine.inputs.walk_header import MAX_CHUNKS, MAX_HEADER_BYTES, VERSION, Header, StoredPrompt, read_header
from worldreel.engine.shapes import FLAGS_SHAPE, MOTION_SHAPE, NOISE_WORDS, WAN21_LATENTS, parse_size

MAX_WALK_BYTES = 400 * 2**20  # packed or unpacked
MAX_MEMBERS = 16
MAX_CHUNK_NUMBER = 2**40
MAX_PIXEL = 2  # pixels span -1 to 1, and the resize overshoots at edges
MAX_LATENT = 10_000  # latents are normalised, so real ones stay near 1
# Released versions let the rounding of a client's motions add up in the poses, so this is looser than for one motion.
ROTATION_DRIFT = 0.5
DAMAGE = (  # what zipfile and NumPy raise at a bad file
    *(zipfile.BadZipFile, zlib.error, struct.error, EOFError, OSError),
    *(KeyError, ValueError, TypeError, OverflowError, RuntimeError),
)


def save_walk(path: Path, walk: Walk, latents: bool = True) -> None:
    with whole_file(path) as partial, partial.open("wb") as file:
        write_walk(file, walk, latents)


def write_walk(file: IO[bytes], walk: Walk, latents: bool = True) -> None:
    """The same walk always gives the same bytes."""
    walk = walk.cut()
    origin, recorded = walk.origin, walk.inputs.values()
    if not latents and not walk.replays:
        raise InputError("this walk is so long that it has forgotten its middle, and is no use without", "latents")
    if latents and walk.nbytes > MAX_WALK_BYTES:
        raise InputError(
            f"with its latents this walk would be over the {MAX_WALK_BYTES // 2**20} MiB that can be opened again; "
            "save it without them",
            "latents",
        )
    prompts = {origin.prompt.text: origin.prompt} | {inputs.prompt.text: inputs.prompt for inputs in recorded}
    numbers = {text: number for number, text in enumerate(prompts)}
    header = Header(
        format="worldreel walk",
        version=VERSION if origin.latents != WAN21_LATENTS or origin.keys_only or walk.seeds else 1,
        **{name: getattr(origin, name) for name in ("model", "fingerprint", "preset", "seed", "restore_depth")},
        size=str(origin.size),
        intrinsics=origin.intrinsics,
        frames=walk.frames,
        latents=origin.latents,
        keys_only=origin.keys_only,
        prompts=[StoredPrompt(text=prompt.text, ids=prompt.ids) for prompt in prompts.values()],
    )
    kept, moves = sorted(walk.states) if latents else [], (len(recorded), origin.preset.chunk_frames)
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:

        def add(name: str, dtype: str, shape: tuple[int, ...], parts: Iterable) -> None:
            with archive.open(f"{name}.npy", "w") as member:
                np.lib.format.write_array_header_1_0(member, {"descr": dtype, "fortran_order": False, "shape": shape})
                for piece in parts:
                    member.write(piece if isinstance(piece, memoryview) else np.asarray(piece, dtype).tobytes())

        with archive.open("walk.json", "w") as member:
            member.write(header.text().encode())
        if origin.image is not None:
            add("image", "<f4", origin.image.shape, [origin.image])
        if origin.references is not None:
            add("references", "|u1", origin.references.shape, [origin.references])
        if walk.seeds:
            add("seeds", "<i8", (len(walk.seeds), 2), walk.seeds.items())
        add("chunks", "<i8", moves[:1], [list(walk.inputs)])
        add("prompts", "<i8", moves[:1], [[numbers[inputs.prompt.text] for inputs in recorded]])
        add("motions", "<f8", (*moves, *origin.action_shape), (inputs.motions for inputs in recorded))
        add("poses", "<f8", (*moves, 4, 4), (inputs.poses for inputs in recorded))
        states = [memoryview(walk.states[chunk]) for chunk in kept]
        add("kept", "<i8", (len(kept),), [kept])
        archive.compression = zipfile.ZIP_STORED  # the rest is noise to a compressor
        add("noise", "<u4", (len(kept), NOISE_WORDS), (state[: 4 * NOISE_WORDS] for state in states))
        add("latents", "<f4", (len(kept), *origin.latent_shape), (state[4 * NOISE_WORDS :] for state in states))


def load_walk(path: Path) -> Walk:
    try:
        file = path.open("rb")
    except OSError as error:
        if is_our_trouble(error):
            raise
        raise InputError(f"cannot read {path}: {error.strerror}", "walk") from error
    with file:
        return read_walk(file)


def read_walk(file: IO[bytes]) -> Walk:
    """Nothing that it returns can make a rank fail."""
    if file.seek(0, 2) > MAX_WALK_BYTES:
        raise InputError(f"is over the limit of {MAX_WALK_BYTES // 2**20} MiB", "walk")
    with _blaming_the_file(), open_zip(file) as archive:
        members = archive.infolist()
        if len(members) > MAX_MEMBERS or "walk.json" not in archive.namelist():
            raise InputError("is a zip file, but not a walk", "walk")
        if sum(member.file_size for member in members) > MAX_WALK_BYTES:
            raise InputError(f"unpacks to more than the limit of {MAX_WALK_BYTES // 2**20} MiB", "walk")
        if archive.getinfo("walk.json").file_size > MAX_HEADER_BYTES:
            raise InputError(f"its walk.json is over the limit of {MAX_HEADER_BYTES // 2**20} MiB", "walk")
        with archive.open("walk.json") as member:
            header = read_header(b"".join(pieces(member)))
        return _read(archive, header)


@contextmanager
def _blaming_the_file() -> Iterator[None]:
    try:
        yield
    except DAMAGE as error:
        if is_our_trouble(error) or (isinstance(error, InputError) and error.field == "walk"):
            raise
        # Only the text is kept: the error itself would tie this frame, and the walk's arrays, in a cycle.
        cause = str(first_problem(error) if isinstance(error, ValidationError) else error)
        raise InputError(f"is damaged, or is not a walk file: {cause[:200]}", "walk") from None


def _read(archive: zipfile.ZipFile, header: Header) -> Walk:
    size, preset = parse_size(header.size), header.preset
    prompts = [Prompt(prompt.text, prompt.ids) for prompt in header.prompts]
    _require(size.width % header.latents.token_side == size.height % header.latents.token_side == 0, "size")
    image = None
    if "image.npy" in archive.namelist():
        image = _array(archive, "image", "<f4", (3, size.height, size.width), MAX_PIXEL)
    origin = Origin(
        model=header.model,
        fingerprint=header.fingerprint,
        preset=preset,
        size=size,
        seed=header.seed,
        intrinsics=Intrinsics(*header.intrinsics),
        image=image,
        prompt=prompts[0],
        restore_depth=header.restore_depth,
        latents=header.latents,
        action_shape=FLAGS_SHAPE if header.keys_only else MOTION_SHAPE,
        references=_references(archive) if "references.npy" in archive.namelist() else None,
    )

    chunks = _chunk_numbers(archive, "chunks")
    sink, rest = chunks[: preset.sink_chunks], chunks[preset.sink_chunks :]
    first = max(rest[0], len(sink)) if rest else 0  # a long walk has forgotten the chunks between these two parts
    _require(chunks == [*range(len(sink)), *range(first, first + len(rest))], "chunks")
    kept = _chunk_numbers(archive, "kept")
    numbers = _array(archive, "prompts", "<i8", (len(chunks),)).tolist()
    _require(set(kept) <= set(chunks) and all(0 <= number < len(prompts) for number in numbers), "numbering")
    poses = _matrices(archive, "poses", len(chunks), preset.chunk_frames)
    motions = (_flags if header.keys_only else _matrices)(archive, "motions", len(chunks), preset.chunk_frames)
    states = dict(zip(kept, _states(archive, len(kept), origin), strict=True))

    walk = Walk(origin, header.frames or None)
    if "seeds.npy" in archive.namelist():
        walk.seeds = _seeds(archive)
    for index, chunk in enumerate(chunks):
        walk.add(ChunkInputs(motions[index], poses[index], prompts[numbers[index]]), states.get(chunk), chunk)
    _require(walk.replays or walk.restores, "latents")
    _require(walk.frames > 4 * (walk.chunks - 1) * preset.chunk_frames - 3, "frames")
    return walk


def _stored_shape(archive: zipfile.ZipFile, name: str) -> tuple[int, ...]:
    with archive.open(f"{name}.npy") as member:
        return read_npy_header(member)[0]


def _seeds(archive: zipfile.ZipFile) -> dict[int, int]:
    shape = _stored_shape(archive, "seeds")
    _require(shape[1:] == (2,) and shape[0] <= MAX_CHUNKS, "seeds' shape")
    rows = _array(archive, "seeds", "<i8", shape)
    _require((rows >= 0).all() and (np.diff(rows[:, 0]) > 0).all(), "seeds: none is negative, and their chunks rise")
    return dict(rows.tolist())


def _chunk_numbers(archive: zipfile.ZipFile, name: str) -> list[int]:
    shape = _stored_shape(archive, name)
    _require(len(shape) == 1 and shape[0] <= MAX_CHUNKS, f"{name}'s shape")
    return _array(archive, name, "<i8", shape, MAX_CHUNK_NUMBER).tolist()


def _matrices(archive: zipfile.ZipFile, name: str, chunks: int, chunk_frames: int) -> np.ndarray:
    shape = chunks, chunk_frames, 4, 4
    _require(8 * math.prod(shape) <= MAX_INPUT_BYTES, f"{name}: there are more than a walk keeps")
    matrices = _array(archive, name, "<f8", shape, MAX_COORDINATE)
    _require(is_rigid(matrices, ROTATION_DRIFT), f"{name}: each must be a rotation and a translation")
    return matrices


def _flags(archive: zipfile.ZipFile, name: str, chunks: int, chunk_frames: int) -> np.ndarray:
    flags = _array(archive, name, "<f8", (chunks, chunk_frames, *FLAGS_SHAPE))
    _require(np.isin(flags, (0, 1)).all(), f"{name}: a key's flag is 0 or 1")
    return flags


def _references(archive: zipfile.ZipFile) -> np.ndarray:
    """`Walk.check_fits` holds their shape against the model's."""
    return _array(archive, "references", "|u1", _stored_shape(archive, "references"))


def _states(archive: zipfile.ZipFile, count: int, origin: Origin) -> Iterator[bytes]:
    noise = _array(archive, "noise", "<u4", (count, NOISE_WORDS))
    with _opened(archive, "latents", "<f4", (count, *origin.latent_shape)) as member:
        for words in noise:
            latents = np.empty(origin.latent_shape, "<f4")
            _fill(latents, member, "latents", MAX_LATENT)
            yield b"".join((words.data, latents.data))


def _array(
    archive: zipfile.ZipFile, name: str, dtype: str, shape: tuple[int, ...], limit: float = math.inf
) -> np.ndarray:
    with _opened(archive, name, dtype, shape) as member:
        array = np.empty(shape, dtype)
        _fill(array, member, name, limit)
    array.flags.writeable = False  # forks share it
    return array


@contextmanager
def _opened(archive: zipfile.ZipFile, name: str, dtype: str, shape: tuple[int, ...]) -> Iterator[IO[bytes]]:
    """A member at its first value, once it is known to hold just this array. Its size is within the walk's limit."""
    with archive.open(f"{name}.npy") as member:
        _require(read_npy_header(member) == (shape, False, np.dtype(dtype)), f"{name}'s shape")
        stored = archive.getinfo(f"{name}.npy").file_size - member.tell()
        _require(stored == math.prod(shape) * np.dtype(dtype).itemsize, f"{name}'s length")
        yield member


def _fill(array: np.ndarray, member: IO[bytes], name: str, limit: float) -> None:
    """Piece by piece, so that no second copy is held and other threads get their turns."""
    flat, step = array.reshape(-1), PIECE_BYTES // array.itemsize
    for start in range(0, flat.size, step):
        part = flat[start : start + step]
        data = member.read(part.nbytes)
        _require(len(data) == part.nbytes, f"{name}'s length")
        part[:] = np.frombuffer(data, array.dtype)
        _require(-limit <= part.min() and part.max() <= limit, f"{name}: a value is NaN, or beyond {limit:g}")


def _require(holds: object, what: str) -> None:
    if not holds:
        raise ValueError(f"bad {what}")
