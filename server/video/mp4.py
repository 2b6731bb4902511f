"""A clip as an MP4 file that appears whole or not at all."""

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import av
import numpy as np
from av.container import OutputContainer

from worldreel.server.video import h264
from worldreel.server.video.frames import CORES, check_frames

PARTIAL_SUFFIX = ".mp4.part"  # only a killed process leaves such a file behind


class Mp4Writer:
    """Writes H.264 with the index at the front. Any failure removes the unfinished file and leaves `path` as it was."""

    def __init__(self, path: Path, width: int, height: int, fps: int) -> None:
        self._path = Path(os.path.realpath(path))  # write through a link, not over it
        if self._path.exists() and not self._path.is_file():
            raise OSError(errno.EINVAL, "Not a regular file", str(path))
        self._partial = self._path.with_name(f".{secrets.token_hex(8)}{PARTIAL_SUFFIX}")
        self._size = (width, height)
        self._frames = 0
        self._container: OutputContainer | None = None
        with self._abort_on_failure():
            self._partial.touch(exist_ok=False)  # a bad folder shows now, not after the first chunk is generated
            self._container = av.open(str(self._partial), "w", format="mp4", options={"movflags": "+faststart"})
            self._stream = self._container.add_stream("libx264", rate=fps)
            repeatable = {"x264-params": "cpu-independent=1"}  # or the bytes can depend on the clips encoded before
            h264.configure(self._stream.codec_context, width, height, fps, preset="veryfast", **repeatable)
            self._stream.codec_context.thread_type = "FRAME"
            self._stream.codec_context.thread_count = min(CORES, 4)

    def write(self, frames: np.ndarray) -> None:
        """Append uint8 frames (T, H, W, 3)."""
        if self._container is None:
            raise ValueError("the MP4 writer is closed")
        with self._abort_on_failure():
            check_frames(frames, *self._size)
            for frame in frames:
                self._container.mux(self._stream.encode(h264.to_yuv(frame, self._frames)))
                self._frames += 1

    def close(self) -> None:
        """Finish the file and give it its name. Does nothing once the writer is closed or aborted."""
        if self._container is None:
            return
        with self._abort_on_failure():
            if not self._frames:
                raise ValueError("an MP4 needs at least one frame")
            self._container.mux(self._stream.encode(None))
            self._container.close()
            with self._partial.open("rb+") as file:
                os.fsync(file.fileno())  # or a power cut could leave the name without the contents
            self._partial.replace(self._path)
        self._container = None

    def abort(self) -> None:
        """Drop the unfinished file. Does nothing once the writer is closed."""
        container, self._container = self._container, None
        with suppress(OSError):
            self._partial.unlink()  # first, so that closing does not rewrite the file to move its index
        if container is not None:
            with suppress(av.FFmpegError, OSError):
                container.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.close()
        else:
            self.abort()

    @contextmanager
    def _abort_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (av.FFmpegError, OSError) as error:
            self.abort()
            raise OSError(error.errno, error.strerror, str(self._path)) from error
        except BaseException:
            self.abort()
            raise
