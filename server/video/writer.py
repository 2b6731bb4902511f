"""What every video file shares: it takes frames as they come, and appears whole or not at all."""

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import av
import numpy as np

from worldreel.server.video.frames import check_frames

PARTIAL_SUFFIX = ".part"  # only a killed process leaves such a file behind


class VideoWriter:
    """Any failure removes the unfinished file and leaves `path` as it was. A format fills in the last four methods."""

    def __init__(self, path: Path, width: int, height: int, fps: int) -> None:
        self.frames = 0
        self._path = Path(os.path.realpath(path))  # write through a link, not over it
        if self._path.exists() and not self._path.is_file():
            raise OSError(errno.EINVAL, "Not a regular file", str(path))
        self._partial = self._path.with_name(f".{secrets.token_hex(8)}{self._path.suffix}{PARTIAL_SUFFIX}")
        self._size, self._fps, self._closed = (width, height), fps, False
        with self._abort_on_failure():
            self._begin()

    def write(self, frames: np.ndarray) -> None:
        """Append uint8 frames (T, H, W, 3)."""
        if self._closed:
            raise ValueError("the video writer is closed")
        with self._abort_on_failure():
            check_frames(frames, *self._size)
            for frame in frames:
                self._add(frame)
                self.frames += 1

    def close(self) -> None:
        """Finish the file and give it its name. Does nothing once the writer is closed or aborted."""
        if self._closed:
            return
        with self._abort_on_failure():
            if not self.frames:
                raise ValueError("a video needs at least one frame")
            self._finish()
        self._closed = True

    def abort(self) -> None:
        """Drop the unfinished file. Does nothing once the writer is closed."""
        if not self._closed:
            self._closed = True
            with suppress(av.FFmpegError, OSError):
                self._drop()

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

    def _begin(self) -> None:
        self._partial.touch(exist_ok=False)  # a bad folder shows now, not after the first chunk is generated

    def _add(self, frame: np.ndarray) -> None:
        raise NotImplementedError

    def _finish(self) -> None:
        with self._partial.open("rb+") as file:
            os.fsync(file.fileno())  # or a power cut could leave the name without the contents
        self._partial.replace(self._path)

    def _drop(self) -> None:
        self._partial.unlink()


class FfmpegWriter(VideoWriter):
    """A format that FFmpeg encodes."""

    container_format: str
    container_options: tuple[tuple[str, str], ...] = ()
    codec: str
    _container: av.container.OutputContainer | None = None

    def _configure(self, context: av.VideoCodecContext) -> None:
        raise NotImplementedError

    def _convert(self, frame: np.ndarray) -> av.VideoFrame:
        raise NotImplementedError

    def _begin(self) -> None:
        super()._begin()
        self._container = av.open(str(self._partial), "w", self.container_format, dict(self.container_options))
        stream = self._container.add_stream(self.codec, rate=self._fps)
        assert isinstance(stream, av.VideoStream)
        self._stream = stream
        stream.width, stream.height = self._size
        self._configure(stream.codec_context)

    def _add(self, frame: np.ndarray) -> None:
        converted = self._convert(frame)
        converted.pts = self.frames
        self._encode(converted)

    def _encode(self, frame: av.VideoFrame | None) -> None:
        assert self._container is not None
        self._container.mux(self._stream.encode(frame))

    def _finish(self) -> None:
        self._encode(None)
        self._stream.container.close()
        super()._finish()

    def _drop(self) -> None:
        try:
            super()._drop()  # first, so that closing an MP4 does not rewrite the file to move its index
        finally:
            if self._container is not None:
                self._container.close()
