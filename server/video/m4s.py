"""Live H.264 as one continuous fragmented MP4, for browsers' Media Source and for any player.

FFmpeg's muxer keeps each frame until it has seen the next, which would delay a chunk's last frame by a whole chunk.
So the encoder's bare packets go into boxes of our own.
"""

import av
import numpy as np
from av.codec.context import Flags

from worldreel.server.video import boxes, h264
from worldreel.server.video.frames import CORES, POOL, Payload, check_frames

_KEY_FRAME_SECONDS = 2  # a browser can free played video only up to a key frame
_SPS, _PPS = 7, 8


class M4sEncoder:
    """Constrained Baseline, one fragment per frame. The first payload starts with the init segment and a key frame."""

    def __init__(self, width: int, height: int, fps: int, first_frame: int = 0) -> None:
        context = av.CodecContext.create("libx264", "w")
        h264.configure(context, width, height, fps, preset="ultrafast", tune="zerolatency", profile="baseline")
        context.gop_size = _KEY_FRAME_SECONDS * fps
        context.thread_type = "SLICE"  # threads that took a frame each would hold frames back
        context.thread_count = min(CORES, 8)
        context.flags |= Flags.global_header  # the parameter sets are then known before the first frame
        context.open()
        headers = {unit[0] & 0x1F: unit for unit in _nal_units(context.extradata or b"")}

        self.codec = f"avc1.{headers[_SPS][1:4].hex().upper()}"  # profile, constraints, level
        self._context = context
        self._size = (width, height)
        self._first_frame = first_frame
        self._frames = 0
        self._unsent_init = boxes.init_segment(width, height, fps, headers[_SPS], headers[_PPS])

    def encode(self, frames: np.ndarray) -> Payload:
        check_frames(frames, *self._size)
        parts = [self._unsent_init]
        # Later frames change colour space while earlier ones are being encoded.
        for frame in POOL.map(h264.to_yuv, frames, range(self._frames, self._frames + len(frames))):
            (packet,) = self._context.encode(frame)
            index = self._first_frame + self._frames
            self._frames += 1
            parts.append(boxes.fragment(self._frames, index, _nal_units(bytes(packet)), packet.is_keyframe))
        self._unsent_init = b""
        return Payload(b"".join(parts), None)


def _nal_units(annex_b: bytes) -> list[bytes]:
    """Split at start codes. A unit never holds one and never ends in zero, so a zero there belongs to the next code."""
    return [unit.rstrip(b"\0") for unit in annex_b.split(b"\0\0\1")[1:]]
