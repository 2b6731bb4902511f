"""The ZIP that `torch.save` writes: `zipfile` reads its directory, and records are then fetched by range."""

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator
from functools import cached_property

from worldreel.engine.checkpoints.files.sources import BLOCK, Source
from worldreel.engine.checkpoints.files.tensors import Storage
from worldreel.engine.errors import InputError

SIGNATURE = b"PK\x03\x04"
LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, length of the name, length of the extra field


class Record(Storage):
    def __init__(self, source: Source, entry: zipfile.ZipInfo, checksums: bool) -> None:
        self.source = source
        self.entry = entry
        self.record = entry.filename
        self.size = entry.file_size
        self.crc32 = entry.CRC if checksums else None
        self.compressed = entry.compress_type != zipfile.ZIP_STORED

    def damaged(self, how: str) -> InputError:
        return InputError(f"{self.source.name} is damaged: record {self.record!r} {how}")

    @cached_property
    def offset(self) -> int:
        # Only the local header knows its padding: the directory's copy of the extra field has another length.
        signature, name, extra = LOCAL_HEADER.unpack(self.source.read(self.entry.header_offset, LOCAL_HEADER.size))
        if signature != SIGNATURE:
            raise self.damaged("has no local header")
        return self.entry.header_offset + LOCAL_HEADER.size + name + extra

    def blocks(self) -> Iterator[bytes]:
        stored = self.source.blocks(self.offset, self.entry.compress_size)
        size = crc = 0
        for block in self._inflate(stored) if self.compressed else stored:
            size += len(block)
            if size > self.size:
                break
            crc = zlib.crc32(block, crc)
            yield block
        if size != self.size:
            raise self.damaged(f"does not have its stated {self.size:,} bytes")
        if self.crc32 not in (None, crc):
            raise self.damaged(f"has CRC-32 {crc:08x} where {self.crc32:08x} was saved")

    def read(self) -> bytes:
        self.source.check_metadata_size(self.size)
        return b"".join(self.blocks())

    def _inflate(self, stored: Iterator[bytes]) -> Iterator[bytes]:
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        try:
            for block in stored:
                while piece := inflater.decompress(block, BLOCK):
                    block = inflater.unconsumed_tail
                    yield piece
        except zlib.error as error:
            raise self.damaged(f"cannot be inflated ({error})") from None


class SourceFile(io.RawIOBase):
    """A Source as the seekable file that `zipfile` wants."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.position = 0

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self.position, self.source.size)[whence]
        if position < 0:
            raise OSError("seek before the start")  # how zipfile learns that a file is short
        self.position = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = max(self.source.size - self.position, 0)
        data = self.source.read(self.position, left if size < 0 else min(size, left))
        self.position += len(data)
        return data


def read_records(source: Source) -> dict[str, Record]:
    """Records by their names inside the archive's one folder: `data.pkl`, `data/0`, ..."""
    try:
        with zipfile.ZipFile(SourceFile(source)) as archive:
            entries = archive.infolist()
    except InputError:
        raise
    except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error) as error:
        raise InputError(f"{source.name} is truncated or damaged: its ZIP directory cannot be read") from error
    pickles = [entry for entry in entries if entry.filename.partition("/")[2] == "data.pkl"]
    if len(pickles) != 1:
        raise InputError(f"{source.name} is a ZIP file, but not one from torch.save, which has one FOLDER/data.pkl")
    folder = pickles[0].filename.removesuffix("data.pkl")
    checksums = pickles[0].CRC != 0  # torch.serialization.set_crc32_options(False) leaves every CRC zero
    return {
        entry.filename.removeprefix(folder): Record(source, entry, checksums)
        for entry in entries
        if entry.filename.startswith(folder)
    }
