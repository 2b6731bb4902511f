"""A result in Python: saved under any name that `generate --out` takes, and shown as a video in a notebook."""

import base64
import io
import itertools
import tempfile
from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from worldreel.engine.errors import InputError
from worldreel.engine.files import whole_file
from worldreel.engine.inputs.timing import DEFAULT_FPS, MAX_FPS


class Frames(np.ndarray):
    """uint8 (T, H, W, 3). It is an array like any other, which can also be saved, and plays in a notebook."""

    fps: int = DEFAULT_FPS
    seed: int | None = None
    prompts: tuple[dict[str, Any], ...] = ()  # each timed prompt, with the frame at which it took effect

    def save(self, path: str | PathLike, fps: int | None = None) -> None:
        save_video(path, [self], self.fps if fps is None else fps)

    def __array_finalize__(self, source: Any) -> None:
        self.fps = getattr(source, "fps", DEFAULT_FPS)  # a part of a video plays at the same rate

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """What is computed from frames is a plain array, or a plain number."""
        return np.asarray(array)[()]

    def _repr_html_(self) -> str | None:
        if self.dtype != np.uint8 or self.ndim != 4 or self.shape[3] != 3 or not self.size:
            return None  # a slice that is no longer a video
        with tempfile.TemporaryDirectory() as folder:
            self.save(file := Path(folder, "frames.webm" if self.shape[1] % 2 or self.shape[2] % 2 else "frames.mp4"))
            return video_tag(file.read_bytes(), file.suffix[1:])


def video_tag(data: bytes, kind: str = "mp4") -> str:
    source = f"data:video/{kind};base64,{base64.b64encode(data).decode()}"
    return f'<video controls loop muted playsinline style="min-width: 384px; max-width: 100%" src="{source}"></video>'


def save_video(path: str | PathLike, chunks: Iterable[np.ndarray], fps: int) -> None:
    """`chunks` are uint8 (T, H, W, 3), and are written as they come."""
    from worldreel.server.video.outputs import open_writer, writer_for  # FFmpeg is slow to load

    if not 1 <= fps <= MAX_FPS:
        raise InputError(f"must be from 1 to {MAX_FPS}", "fps")
    path, chunks = Path(path).expanduser(), iter(chunks)
    writer_for(path, fps, "path")  # before a chunk is made for nothing
    if (first := next(chunks, None)) is None or first.ndim != 4 or not len(first):
        raise InputError("there are no frames (T, H, W, 3) to save", "path")
    with open_writer(path, (first.shape[2], first.shape[1]), fps, "path") as writer:
        for chunk in itertools.chain([first], chunks):
            writer.write(np.asarray(chunk))


def save_mp4(path: str | PathLike, mp4: bytes) -> None:
    """An MP4's own bytes, unless the name asks for another kind of video."""
    import av

    from worldreel.server.video.outputs import WRITERS

    path = Path(path).expanduser()
    if path.suffix.lower() in WRITERS.keys() - {".mp4"}:
        with av.open(io.BytesIO(mp4), "r") as video:
            frames: Iterator[np.ndarray] = (frame.to_ndarray(format="rgb24")[None] for frame in video.decode(video=0))
            save_video(path, frames, round(video.streams.video[0].average_rate or DEFAULT_FPS))
    else:
        with whole_file(path) as partial:
            partial.write_bytes(mp4)
