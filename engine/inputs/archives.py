"""Zip files and NumPy arrays from users, read so that a file costs no more than it is allowed to hold."""

import io
import zipfile
from collections.abc import Iterator
from typing import IO

import numpy as np
from numpy.lib import format as npy

PIECE_BYTES = 2**18


class _SmallReads(io.RawIOBase):
    """`zipfile` reads a whole directory in one call, and then makes an object of each of its entries."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def read(self, size: int = -1) -> bytes:
        if size > PIECE_BYTES:
            raise zipfile.BadZipFile("it has too many members")
        return self._file.read(size)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def seekable(self) -> bool:
        return True


def open_zip(file: IO[bytes]) -> zipfile.ZipFile:
    """Read its members with `pieces`."""
    archive = zipfile.ZipFile(_SmallReads(file))
    # The other methods unpack a whole block, however little is asked for.
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in archive.infolist()):
        raise zipfile.BadZipFile("its compression is not deflate")
    return archive


def pieces(member: IO[bytes]) -> Iterator[bytes]:
    """The rest of a member, which is never more than its `file_size`. Reaching the end checks its checksum."""
    return iter(lambda: member.read(PIECE_BYTES), b"")


def read_npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape, whether the order is Fortran's, and the type."""
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        return read_header(file)
    except zipfile.BadZipFile:
        raise
    except Exception:  # the header is Python source, and its parser fails in many ways
        raise ValueError("the .npy header is damaged") from None
