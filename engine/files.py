"""Files that appear whole or not at all."""

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL_PATTERN = ".*.part"  # only a killed process leaves such a file behind


@contextmanager
def whole_file(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """Gives an empty file to write, which then becomes `path`. Any failure removes it, and leaves `path` as it was."""
    target = Path(os.path.realpath(path))  # write through a link, not over it
    if target.exists() and not target.is_file():
        raise OSError(errno.EINVAL, "Not a regular file", str(path))
    partial = target.with_name(f".{secrets.token_hex(8)}{target.suffix}.part")
    try:
        partial.touch(mode, exist_ok=False)  # a bad folder shows now, not when the work is done
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        yield partial
        with partial.open("r+b") as written:  # Windows syncs only a file that is open for writing
            os.fsync(written.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
