"""Where bytes come from: anything that can give a range of them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

from worldreel.engine.errors import InputError

BLOCK = 16 << 20  # bytes handled at a time; a multiple of every element size
MAX_METADATA = 256 << 20  # the most that is held whole: a pickle, a header, an index or a ZIP directory


class Source(ABC):
    name: str  # for messages
    size: int
    path: Path | None = None  # of a local file

    def blocks(self, offset: int, length: int) -> Iterator[bytes]:
        """The range, in pieces of BLOCK bytes and a last shorter one."""
        if offset < 0 or offset + length > self.size:
            raise InputError(
                f"{self.name} is truncated or damaged: it has {self.size:,} bytes, "
                f"but points to bytes {offset:,} to {offset + length:,}"
            )
        return self._blocks(offset, length) if length else iter(())

    def read(self, offset: int, length: int) -> bytes:
        blocks = self.blocks(offset, length)
        self.check_metadata_size(length)
        return b"".join(blocks)

    def check_metadata_size(self, length: int) -> None:
        if length > MAX_METADATA:
            raise InputError(f"{self.name} has {length:,} bytes of metadata; the limit is {MAX_METADATA >> 20} MiB")

    @abstractmethod
    def _blocks(self, offset: int, length: int) -> Iterator[bytes]: ...

    @abstractmethod
    def sibling(self, name: str) -> "Source":
        """Another file of the same folder."""


class LocalFile(Source):
    path: Path

    def __init__(self, path: Path) -> None:
        if path.is_symlink() and not path.exists():
            raise InputError(
                f"{path} is a link to {path.readlink()}, which does not exist; "
                "copy a model out of the hub's cache with `cp -rL`, or mount the whole cache"
            )
        if not path.is_file():
            raise InputError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
        self.path = path
        self.name = str(path)
        self.size = path.stat().st_size

    def _blocks(self, offset: int, length: int) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            file.seek(offset)
            for done in range(0, length, BLOCK):
                wanted = min(BLOCK, length - done)
                block = file.read(wanted)
                if len(block) < wanted:
                    raise InputError(f"{self.name} was truncated while it was read")
                yield block

    def sibling(self, name: str) -> Source:
        return LocalFile(self.path.parent / name)
