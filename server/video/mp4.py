"""A clip as an MP4 file."""

import av
import numpy as np

from worldreel.server.video import h264
from worldreel.server.video.frames import CORES
from worldreel.server.video.writer import FfmpegWriter


class Mp4Writer(FfmpegWriter):
    """H.264, with the index at the front."""

    container_format, codec = "mp4", "libx264"
    container_options = (("movflags", "+faststart"),)

    def _configure(self, context: av.VideoCodecContext) -> None:
        repeatable = {"x264-params": "cpu-independent=1"}  # without it, the bytes can depend on earlier clips
        h264.configure(context, context.width, context.height, self._fps, preset="veryfast", **repeatable)
        context.thread_type, context.thread_count = "FRAME", min(CORES, 4)

    def _convert(self, frame: np.ndarray) -> av.VideoFrame:
        return h264.to_yuv(frame, self.frames)
