"""What every video file shares: it takes frames as they come, and appears whole or not at all."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

import av
import numpy as np

from worldreel.engine.files import whole_file
from worldreel.server.video.frames import check_frames


class VideoWriter:
    """Any failure removes the unfinished file and leaves `path` as it was. A format fills in the last three methods."""

    def __init__(self, path: Path, width: int, height: int, fps: int) -> None:
        self.frames = 0
        self._path, self._size, self._fps = path, (width, height), fps
        self._unfinished, self._closed = ExitStack(), False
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
            self._unfinished.close()
        self._closed = True

    def abort(self) -> None:
        """Drop the unfinished file. Does nothing once the writer is closed."""
        if not self._closed:
            self._closed = True
            with suppress(av.FFmpegError, OSError), self._unfinished:
                raise InterruptedError  # this tells `whole_file` not to keep the file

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
        self._partial = self._unfinished.enter_context(whole_file(self._path))

    def _add(self, frame: np.ndarray) -> None:
        raise NotImplementedError

    def _finish(self) -> None:
        raise NotImplementedError


class FfmpegWriter(VideoWriter):
    """A format that FFmpeg encodes."""

    container_format: str
    container_options: tuple[tuple[str, str], ...] = ()
    codec: str

    def _configure(self, context: av.VideoCodecContext) -> None:
        raise NotImplementedError

    def _convert(self, frame: np.ndarray) -> av.VideoFrame:
        raise NotImplementedError

    def _begin(self) -> None:
        super()._begin()
        self._container = av.open(str(self._partial), "w", self.container_format, dict(self.container_options))
        self._unfinished.callback(self._container.close)
        # After a failure the file goes first, so that closing an MP4 does not rewrite it to move its index.
        self._unfinished.push(lambda kind, *_: self._partial.unlink() if kind else None)
        stream = self._container.add_stream(self.codec, rate=self._fps)
        assert isinstance(stream, av.VideoStream)
        self._stream = stream
        stream.width, stream.height = self._size
        self._configure(stream.codec_context)

    def _add(self, frame: np.ndarray) -> None:
        converted = self._convert(frame)
        converted.pts = self.frames
        self._container.mux(self._stream.encode(converted))

    def _finish(self) -> None:
        self._container.mux(self._stream.encode(None))
