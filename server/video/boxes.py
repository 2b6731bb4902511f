"""The few MP4 boxes (ISO/IEC 14496-12 and -15) that one fragmented H.264 track needs."""

from struct import pack

from worldreel.server.video.h264 import BT709

_TRACK = 1
_FRAME_TICKS = 1000  # the time scale is fps * 1000, so every rate is exact
_ONE = 0x10000  # in 16.16 fixed point
_IDENTITY = pack(">9I", _ONE, 0, 0, 0, _ONE, 0, 0, 0, 0x40000000)
_KEY_FRAME, _DEPENDENT_FRAME = 0x02000000, 0x01010000


def init_segment(width: int, height: int, fps: int, sps: bytes, pps: bytes) -> bytes:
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


def fragment(sequence: int, frame_index: int, nal_units: list[bytes], key_frame: bool) -> bytes:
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
        _box(b"colr", b"nclx", pack(">3HB", BT709, BT709, BT709, 0)),  # limited range
    )


def _box(kind: bytes, *parts: bytes) -> bytes:
    body = b"".join(parts)
    return pack(">I4s", 8 + len(body), kind) + body


def _full_box(kind: bytes, *parts: bytes, version: int = 0, flags: int = 0) -> bytes:
    return _box(kind, pack(">I", version << 24 | flags), *parts)
