"""Shows that each reader of camera files and walks takes linear time, and refuses a file past a limit quickly.

python benchmarks/parsers.py
"""

import io
import json
import struct
import sys
import time
import zipfile
from collections.abc import Callable

import numpy as np

from worldreel.engine.errors import InputError
from worldreel.engine.inputs.camera import Intrinsics
from worldreel.engine.inputs.prompt import Prompt
from worldreel.engine.inputs.trajectory import MAX_CAMERA_BYTES, MAX_POSES, read_trajectory
from worldreel.engine.inputs.walk import ChunkInputs, Origin, Walk
from worldreel.engine.inputs.walk_file import read_walk, write_walk
from worldreel.engine.presets import PRESETS
from worldreel.engine.shapes import Size

USUAL_POSES, USUAL_CHUNKS = 1000, 100
MAX_GROWTH, MAX_REFUSAL_S = 15, 1

Reader = Callable[[bytes], object]


def lines(row: Callable[[int], str]) -> Callable[[int], bytes]:
    return lambda count: "".join(f"{row(i)}\n" for i in range(count)).encode()


def listed(entry: Callable[[int], object], key: str | None = None) -> Callable[[int], bytes]:
    def write(count: int) -> bytes:
        entries = [entry(i) for i in range(count)]
        return json.dumps({key: entries} if key else entries).encode()

    return write


def matrix(i: int) -> list[list[float]]:
    return [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, i / 10]]


def colmap_binary(count: int) -> bytes:
    images = (struct.pack("<I7dI", i, 1, 0, 0, 0, 0, 0, i, 1) + b"%d.png\0" % i + bytes(8) for i in range(count))
    return struct.pack("<Q", count) + b"".join(images)


def npy(count: int) -> bytes:
    np.save(file := io.BytesIO(), np.float32([matrix(i) for i in range(count)]))
    return file.getvalue()


def vipe(count: int) -> bytes:
    np.savez(file := io.BytesIO(), data=np.float32([matrix(i) for i in range(count)]), inds=np.arange(count))
    return file.getvalue()


CAMERA_FILES = {
    "TUM": lines(lambda i: f"{i / 30:.4f} 0 0 {i / 10} 0 0 0 1"),
    "MonST3R": lines(lambda i: f"{i}.0 0 0 {i / 10} 1 0 0 0"),
    "RealEstate10K": lines(lambda i: f"{33367 * i} 0.5 0.9 0.5 0.5 0 0 1 0 0 0 0 1 0 0 0 0 1 {i / 10}"),
    ".chan": lines(lambda i: f"{i} 0 0 {i / 10} 0 5 0 27"),
    "Matrices as text": lines(lambda i: f"1,0,0,0,0,1,0,0,0,0,1,{i / 10}"),
    "COLMAP text": lines(lambda i: f"{i} 1 0 0 0 0 0 {i / 10} 1 {i}.png\n1.5 2.5 -1"),
    "COLMAP binary": colmap_binary,
    "transforms.json": listed(lambda i: {"file_path": f"{i}.png", "transform_matrix": matrix(i)}, "frames"),
    "camera_path.json": listed(lambda i: {"camera_to_world": matrix(i)}, "camera_path"),
    "ns-export": listed(lambda i: {"file_path": f"{i}.png", "transform": matrix(i)}),
    "3DGS": listed(lambda i: {"img_name": f"{i}", "position": [0, 0, i], "rotation": np.eye(3).tolist()}),
    ".npy": npy,
    "ViPE": vipe,
}


def walk_file(chunks: int) -> bytes:
    """Of 64x64 pixels, with a new prompt in every chunk."""
    size, first = Size(64, 64), Prompt("a lake", (4, 1))
    walk = Walk(Origin("demo", "0", PRESETS["default"], size, 1, Intrinsics(500, 500, 32, 32), None, first, 12))
    still = np.tile(np.eye(4), (3, 1, 1))
    for chunk in range(chunks):
        walk.add(ChunkInputs(still, still, Prompt(f"lake {chunk}", (4, 1))), bytes(walk.origin.state_bytes))
    write_walk(file := io.BytesIO(), walk)
    return file.getvalue()


def zipped(members: dict[str, bytes]) -> bytes:
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def read_walk_bytes(data: bytes) -> Walk:
    return read_walk(io.BytesIO(data))


PAST_A_LIMIT: dict[str, tuple[Reader, Callable[[], bytes]]] = {
    "A camera file over 16 MiB": (read_trajectory, lambda: b"0 " * MAX_CAMERA_BYTES),
    "16 MiB of empty lines": (read_trajectory, lambda: b"\n" * MAX_CAMERA_BYTES),
    "16 MiB of comment lines": (read_trajectory, lambda: b"#\n" * (MAX_CAMERA_BYTES // 2)),
    "A walk of nested arrays": (read_walk_bytes, lambda: zipped({"walk.json": b"[[[[0]]]]," * 6_000_000})),
    "A walk of numbers": (read_walk_bytes, lambda: zipped({"walk.json": b"[" + b"0," * 30_000_000})),
    "A walk of 100,000 members": (read_walk_bytes, lambda: zipped({str(i): b"" for i in range(100_000)})),
    "A walk that unpacks to 401 MiB": (read_walk_bytes, lambda: zipped({"walk.json": bytes(401 * 2**20)})),
}


def reading_seconds(read: Reader, data: bytes) -> float:
    """The best of five, in CPU time."""
    times = []
    for _ in range(5):
        started = time.thread_time()
        read(data)
        times.append(time.thread_time() - started)
    return min(times)


def refusal_seconds(read: Reader, data: bytes) -> float:
    started = time.thread_time()
    try:
        read(data)
    except InputError:
        return time.thread_time() - started
    sys.exit("a file past a limit was read")


def main() -> None:
    growths, refusals = [], []
    print("| File | Usual | Ten times as long | Growth |\n|---|---|---|---|")
    readers = {name: (read_trajectory, write, USUAL_POSES) for name, write in CAMERA_FILES.items()}
    for name, (read, write, usual) in (readers | {"Walk": (read_walk_bytes, walk_file, USUAL_CHUNKS)}).items():
        short, long = (reading_seconds(read, write(count)) for count in (usual, 10 * usual))
        growths.append(long / short)
        print(f"| {name} | {1000 * short:.1f} ms | {1000 * long:.1f} ms | {growths[-1]:.1f} |")

    print("\n| Past a limit | Refused in |\n|---|---|")
    for name, write in CAMERA_FILES.items():
        refusals.append(refusal_seconds(read_trajectory, write(MAX_POSES + 1)))
        print(f"| {name}, with a pose too many | {1000 * refusals[-1]:.0f} ms |")
    for name, (read, make) in PAST_A_LIMIT.items():
        refusals.append(refusal_seconds(read, make()))
        print(f"| {name} | {1000 * refusals[-1]:.0f} ms |")
    if max(growths) > MAX_GROWTH or max(refusals) > MAX_REFUSAL_S:
        sys.exit(f"a growth is over {MAX_GROWTH}, or a refusal took over {MAX_REFUSAL_S} s")


if __name__ == "__main__":
    main()
