"""Live H.264 as one continuous fragmented MP4, for browsers' Media Source and for any player.

FFmpeg's muxer keeps each frame until it has seen the next, which would delay a chunk's last frame by a whole chunk.
So the encoder's bare packets go into boxes of our own (ISO/IEC 14496-12 and -15).
"""

from collections.abc import Iterable
from itertools import pairwise
from struct import pack, pack_into, unpack_from

import av
import numpy as np
from av.codec.context import Flags

from worldreel.server.video import h264
from worldreel.server.video.frames import CORES, POOL, Payload, check_frames

_KEY_FRAME_SECONDS = 2  # a browser can free played video only up to a key frame
_SPS, _PPS = 7, 8
_TRACK = 1
_FRAME_TICKS = 1000  # the time scale is fps * 1000, so every rate is exact
_ONE = 0x10000  # in 16.16 fixed point
_IDENTITY = pack(">9I", _ONE, 0, 0, 0, _ONE, 0, 0, 0, 0x40000000)
_KEY_FRAME, _DEPENDENT_FRAME = 0x02000000, 0x01010000
# Every fragment that `_fragment` makes has these fields at these offsets.
_SEQUENCE_AT, _TIME_AT, _SAMPLE_FLAGS_AT = 20, 60, 96


class M4sEncoder:
    """Constrained Baseline, one fragment per frame. The first payload starts with the init segment and a key frame."""

    def __init__(
        self,
        width: int,
        height: int,
        fps: int,
        first_frame: int = 0,
        key_frame_s: int = _KEY_FRAME_SECONDS,
        crf: int = h264.CRF,
    ) -> None:
        context = av.CodecContext.create("libx264", "w")
        options = {"preset": "ultrafast", "tune": "zerolatency", "profile": "baseline", "crf": str(crf)}
        h264.configure(context, width, height, fps, **options)
        context.gop_size = key_frame_s * fps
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
        self._unsent_init = _init_segment(width, height, fps, headers[_SPS], headers[_PPS])

    def encode(self, frames: np.ndarray) -> Payload:
        check_frames(frames, *self._size)
        parts = [self._unsent_init]
        # Later frames change colour space while earlier ones are being encoded.
        for frame in POOL.map(h264.to_yuv, frames, range(self._frames, self._frames + len(frames))):
            (packet,) = self._context.encode(frame)
            index = self._first_frame + self._frames
            self._frames += 1
            parts.append(_fragment(self._frames, index, _nal_units(bytes(packet)), packet.is_keyframe))
        self._unsent_init = b""
        return Payload(b"".join(parts), None)


def split(payload: bytes) -> tuple[bytes, list[bytes]]:
    """A payload's init segment, which is empty after the first payload, and the fragment of each frame."""
    starts, offset = [], 0
    while offset < len(payload):
        size, kind = unpack_from(">I4s", payload, offset)
        if kind == b"moof":
            starts.append(offset)
        offset += size
    return payload[: starts[0]], [payload[start:end] for start, end in pairwise([*starts, offset])]


def is_key_frame(fragment: bytes) -> bool:
    return unpack_from(">I", fragment, _SAMPLE_FLAGS_AT)[0] == _KEY_FRAME


def renumbered(fragments: Iterable[bytes], first_frame: int) -> bytes:
    """The fragments end to end, as the frames from `first_frame` on of a stream that began at 0."""
    joined = bytearray()
    for index, fragment in enumerate(fragments, first_frame):
        start = len(joined)
        joined += fragment
        pack_into(">I", joined, start + _SEQUENCE_AT, index + 1)
        pack_into(">Q", joined, start + _TIME_AT, index * _FRAME_TICKS)
    return bytes(joined)


def _nal_units(annex_b: bytes) -> list[bytes]:
    """Split at start codes. A unit never holds one and never ends in zero, so a zero there belongs to the next code."""
    return [unit.rstrip(b"\0") for unit in annex_b.split(b"\0\0\1")[1:]]


def _init_segment(width: int, height: int, fps: int, sps: bytes, pps: bytes) -> bytes:
    """`ftyp` and `moov`. Durations are zero, which tells a browser that the stream is live."""
    timescale = fps * _FRAME_TICKS
    no_samples = _box(
        b"stbl",
        _full_box(b"stsd", pack(">I", 1), _sample_entry(width, height, sps, pps)),
        _full_box(b"stts", bytes(4)),
        _full_box(b"stsc", bytes(4)),
        _full_box(b"stsz", bytes(8)),
        _full_box(b"stco", bytes(4)),
    )
    data_is_here = _box(b"dinf", _full_box(b"dref", pack(">I", 1), _full_box(b"url ", flags=1)))
    media = _box(
        b"mdia",
        _full_box(b"mdhd", pack(">8xI4xH2x", timescale, 0x55C4)),  # language "und"
        _full_box(b"hdlr", pack(">4x4s12x", b"vide"), b"Video\0"),
        _box(b"minf", _full_box(b"vmhd", bytes(8), flags=1), data_is_here, no_samples),
    )
    track_header = pack(">8xI24x", _TRACK) + _IDENTITY + pack(">II", width * _ONE, height * _ONE)
    movie = _box(
        b"moov",
        # Time scale, rate 1, volume 1, and last the next free track id.
        _full_box(b"mvhd", pack(">8xI4xIH10x", timescale, _ONE, 0x100), _IDENTITY, pack(">24xI", _TRACK + 1)),
        _box(b"trak", _full_box(b"tkhd", track_header, flags=3), media),  # enabled, and part of the movie
        _box(b"mvex", _full_box(b"trex", pack(">3I8x", _TRACK, 1, _FRAME_TICKS))),
    )
    return _box(b"ftyp", b"iso5", bytes(4), b"iso5", b"iso6", b"mp41") + movie


def _fragment(sequence: int, frame_index: int, nal_units: list[bytes], key_frame: bool) -> bytes:
    """`moof` and `mdat` for one frame. `sequence` counts a stream's fragments from 1."""
    sample = b"".join(pack(">I", len(unit)) + unit for unit in nal_units)
    sample_flags = _KEY_FRAME if key_frame else _DEPENDENT_FRAME

    def moof(sample_offset: int) -> bytes:
        track = _box(
            b"traf",
            _full_box(b"tfhd", pack(">I", _TRACK), flags=0x020000),  # offsets count from this moof
            _full_box(b"tfdt", pack(">Q", frame_index * _FRAME_TICKS), version=1),
            # One sample; the flags announce its offset, duration, size and flags.
            _full_box(b"trun", pack(">5I", 1, sample_offset, _FRAME_TICKS, len(sample), sample_flags), flags=0x701),
        )
        return _box(b"moof", _full_box(b"mfhd", pack(">I", sequence)), track)

    return moof(len(moof(0)) + 8) + _box(b"mdat", sample)


def _sample_entry(width: int, height: int, sps: bytes, pps: bytes) -> bytes:
    # Version 1, the profile and level, 4-byte unit lengths, then one parameter set of each kind.
    decoder = b"\x01" + sps[1:4] + b"\xff" + pack(">BH", 0xE1, len(sps)) + sps + pack(">BH", 1, len(pps)) + pps
    return _box(
        b"avc1",
        # Data reference 1, the size, 72 dpi, one frame per sample, 24-bit colour without a palette.
        pack(">6xH16xHHII4xH32xHh", 1, width, height, 72 * _ONE, 72 * _ONE, 1, 24, -1),
        _box(b"avcC", decoder),
        _box(b"colr", b"nclx", pack(">3HB", h264.BT709, h264.BT709, h264.BT709, 0)),  # limited range
    )


def _box(kind: bytes, *parts: bytes) -> bytes:
    body = b"".join(parts)
    return pack(">I4s", 8 + len(body), kind) + body


def _full_box(kind: bytes, *parts: bytes, version: int = 0, flags: int = 0) -> bytes:
    return _box(kind, pack(">I", version << 24 | flags), *parts)
