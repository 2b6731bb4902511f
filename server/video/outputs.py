"""The kinds of file that a video can be saved as. The file's name chooses one."""

import logging
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
from PIL import Image

from worldreel.engine.errors import InputError
from worldreel.server.video import h264
from worldreel.server.video.frames import CORES
from worldreel.server.video.mp4 import Mp4Writer
from worldreel.server.video.writer import FfmpegWriter, VideoWriter

log = logging.getLogger("worldreel")

# Browsers show a frame of 10 ms or less for 100 ms. A GIF counts time in steps of 10 ms, and a WebP in steps of 1 ms.
MAX_GIF_FPS, MAX_WEBP_FPS = 50, 90


class WebmWriter(FfmpegWriter):
    """VP9, with the colours of an MP4."""

    container_format, codec = "webm", "libvpx-vp9"
    container_options = (("fflags", "+bitexact"),)  # without it, each file gets a random id

    def _configure(self, context: av.VideoCodecContext) -> None:
        h264.configure(context, context.width, context.height, self._fps, crf="24", **{"cpu-used": "4"})
        context.bit_rate, context.thread_count = 0, min(CORES, 4)

    def _convert(self, frame: np.ndarray) -> av.VideoFrame:
        return h264.to_yuv(frame, self.frames)


class GifWriter(FfmpegWriter):
    """Each frame has a palette of its own, since a new prompt can change every colour."""

    container_format, codec = "gif", "gif"

    def _configure(self, context: av.VideoCodecContext) -> None:
        context.pix_fmt = "pal8"

    def _convert(self, frame: np.ndarray) -> av.VideoFrame:
        picture = Image.fromarray(frame).quantize()
        colours = np.reshape(picture.getpalette() or [], (-1, 3))
        palette = np.full((256, 4), 255, np.uint8)  # alpha, red, green, blue
        palette[: len(colours), 1:] = colours
        return av.VideoFrame.from_ndarray((np.array(picture), palette), "pal8")  # type: ignore[arg-type]


class WebpWriter(FfmpegWriter):
    container_format, codec = "webp", "libwebp_anim"
    container_options = (("loop", "0"),)

    def _configure(self, context: av.VideoCodecContext) -> None:
        context.pix_fmt, context.options = "bgra", {"quality": "90"}

    def _convert(self, frame: np.ndarray) -> av.VideoFrame:
        return av.VideoFrame.from_ndarray(frame, "rgb24").reformat(format="bgra", threads=1)


class NpyWriter(VideoWriter):
    """Lossless uint8 (T, H, W, 3)."""

    def _begin(self) -> None:
        super()._begin()
        self._write_header()

    def _add(self, frame: np.ndarray) -> None:
        with self._partial.open("ab") as file:
            file.write(frame.tobytes())

    def _finish(self) -> None:
        self._write_header()  # numpy leaves room in it for the first axis to grow

    def _write_header(self) -> None:
        header = {"descr": "|u1", "fortran_order": False, "shape": (self.frames, *self._size[::-1], 3)}
        with self._partial.open("rb+") as file:
            np.lib.format.write_array_header_1_0(file, header)


class PngWriter(VideoWriter):
    """A file for each frame. They wait in a hidden folder, and get their names together at the end."""

    def _begin(self) -> None:
        folder = tempfile.TemporaryDirectory(".part", ".", self._path.parent)
        self._partial = Path(self._unfinished.enter_context(folder))

    def _add(self, frame: np.ndarray) -> None:
        Image.fromarray(frame).save(self._partial / str(self.frames), "PNG", compress_level=3)

    def _finish(self) -> None:
        for index in range(self.frames):
            (self._partial / str(index)).replace(numbered(self._path, index))
        if (stale := numbered(self._path, self.frames)).exists():
            log.warning("%s and any after it are left from an earlier, longer video", stale)


WRITERS: dict[str, type[VideoWriter]] = {
    ".mp4": Mp4Writer,
    ".webm": WebmWriter,
    ".gif": GifWriter,
    ".webp": WebpWriter,
    ".png": PngWriter,
    ".npy": NpyWriter,
}


def numbered(path: Path, index: int) -> Path:
    """The number takes the place of %04d or ####, or else follows the name, as in shot_0000.png."""
    marks = list(re.finditer(r"%(0?[0-9])?d|#+", path.stem))
    if not marks:
        return path.with_stem(f"{path.stem}_{index:04}")
    mark = marks[-1]
    digits = len(mark[0]) if "#" in mark[0] else int(mark[1] or 1)
    return path.with_stem(f"{path.stem[: mark.start()]}{index:0{digits}}{path.stem[mark.end() :]}")


def files_of(path: Path, frames: int) -> Iterator[Path]:
    """The files that a video of this name and length is saved as."""
    if WRITERS.get(path.suffix.lower()) is PngWriter:
        yield from (numbered(path, index) for index in range(frames))
    else:
        yield path


def writer_for(path: Path, fps: int, field: str = "out") -> type[VideoWriter]:
    writer = WRITERS.get(path.suffix.lower())
    if writer is None or path.is_dir():
        raise InputError(f"must be a file that ends in one of {', '.join(WRITERS)}, not {path}", field)
    if writer is GifWriter and fps > MAX_GIF_FPS:
        raise InputError(f"a GIF plays at most {MAX_GIF_FPS} frames a second", "fps")
    if writer is WebpWriter and fps > MAX_WEBP_FPS:
        raise InputError(f"a WebP plays at most {MAX_WEBP_FPS} frames a second", "fps")
    return writer


def open_writer(path: Path, size: tuple[int, int], fps: int, field: str = "out") -> VideoWriter:
    writer = writer_for(path, fps, field)
    path.parent.mkdir(parents=True, exist_ok=True)
    return writer(path, *size, fps)
