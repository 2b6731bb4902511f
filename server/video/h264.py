"""The H.264 settings that files and streams share. The colour matrix and its tags stand together so that they agree."""

import threading
from fractions import Fraction

import av
import numpy as np
from av.video.codeccontext import VideoCodecContext
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

BT709 = 1  # its code as primaries, as transfer function and as matrix (ITU-T H.273)
CRF = 18


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.reformatter = VideoReformatter()  # costly to set up, and not safe to share


_thread = _PerThread()


def configure(context: VideoCodecContext, width: int, height: int, fps: int, **options: str) -> None:
    """Set up a libx264 context for frames from `to_yuv`, whose timestamps count frames."""
    context.width, context.height, context.pix_fmt = width, height, "yuv420p"
    context.framerate, context.time_base = Fraction(fps), Fraction(1, fps)
    context.colorspace = context.color_primaries = context.color_trc = BT709
    context.color_range = ColorRange.MPEG
    context.options = {"crf": str(CRF), **options}


def to_yuv(rgb: np.ndarray, index: int) -> av.VideoFrame:
    """Frame number `index` of a video, in limited-range BT.709."""
    frame = av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(rgb), format="rgb24")
    frame = _thread.reformatter.reformat(
        frame,
        format="yuv420p",
        dst_colorspace=Colorspace.ITU709,
        dst_color_range=ColorRange.MPEG,
        threads=1,  # by default, every calling thread would start one more for each core
    )
    frame.pts = index
    return frame
