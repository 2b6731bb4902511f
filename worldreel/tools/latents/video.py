"""A video's frames as a player shows them. Every failure is an InputError or an OSError."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

from worldreel.engine.errors import InputError, is_our_trouble
from worldreel.engine.inputs.viewer import Orientation, as_shown

BT709, UNTAGGED = 1, 2
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}


@contextmanager
def _open_video(path: Path) -> Iterator[Any]:
    try:
        # Given a name, FFmpeg would take the "12:" of "12:30.mp4" for a protocol.
        with path.open("rb") as file, av.open(file, metadata_errors="ignore") as container:
            stream = container.streams.best("video")  # the first may be a cover picture or a preview
            if stream is None:
                raise InputError("has no video stream")
            yield stream
    except av.FFmpegError as error:
        if is_our_trouble(error):
            raise
        raise InputError(f"not a readable video ({error.strerror})") from error


def count_frames(path: Path, limit: int) -> int:
    """A video's length, up to `limit`, without decoding it."""
    with _open_video(path) as stream:
        shown = (packet for packet in stream.container.demux(stream) if packet.size and not packet.is_discard)
        return sum(1 for _ in islice(shown, limit))


def read_frames(path: Path, count: int) -> Iterator[np.ndarray]:
    """The first `count` frames, each as uint8 (H, W, 3) with square pixels."""
    done = 0
    with _open_video(path) as stream:
        for frame in islice(_decode(stream), count):
            side_data = {kind.name: data for kind, data in frame.side_data.items()}
            if frame.colorspace == UNTAGGED and (frame.width >= 1280 or frame.height > 576):
                frame.colorspace = BT709  # players take HD for BT.709, where FFmpeg takes everything for BT.601
            width = round(frame.width * (stream.sample_aspect_ratio or 1))
            has_alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
            image = Image.fromarray(frame.to_ndarray(format="rgba" if has_alpha else "rgb24", width=width))
            image.info = {
                "icc_profile": bytes(side_data.get("ICC_PROFILE", b"")),
                "nclx_profile": {"color_primaries": frame.color_primaries, "transfer_characteristics": frame.color_trc},
            }
            yield as_shown(image, _turn(side_data.get("DISPLAYMATRIX")))
            done += 1
    if done < count:
        raise InputError(f"has {done} frames, and a sample needs {count}")


def _decode(stream: Any) -> Iterator[Any]:
    """A WebM keeps its transparency beside the picture, where only libvpx looks for it."""
    tags = {name.lower(): value for name, value in stream.metadata.items()}
    decoder = stream.codec_context
    if tags.get("alpha_mode") == "1" and decoder.name in ALPHA_DECODERS:
        stored, decoder = decoder, av.CodecContext.create(ALPHA_DECODERS[decoder.name], "r")
        for name in ("colorspace", "color_range", "color_primaries", "color_trc"):  # the container's
            setattr(decoder, name, getattr(stored, name))
    for packet in stream.container.demux(stream):
        yield from decoder.decode(packet)


def _turn(matrix: Any) -> Orientation:
    """A display matrix shows (x, y) at (ax + cy, bx + dy). Its angle alone would miss a mirror."""
    if matrix is None:
        return Orientation()
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    swapped = abs(b) > abs(a)
    x, y = (b, c) if swapped else (a, d)
    return Orientation(-1 if x < 0 else 1, -1 if y < 0 else 1, swapped)
