"""A server's hold on its data folder."""

import fcntl
from contextlib import suppress
from pathlib import Path

from worldreel.engine.errors import InputError
from worldreel.engine.ledger.database import make_data_folder

# SQLite needs room for its side files even to read. This much is set aside at each stop, and freed at the next start,
# so that a server can start on a disk that has filled meanwhile, and clear it.
RESERVE_BYTES = 512 * 1024


class DataFolder:
    def __init__(self, path: Path) -> None:
        make_data_folder(path)
        try:
            self._lock = (path / "server.lock").open("a+b", buffering=0)
        except OSError as error:
            raise InputError(
                f"cannot write in {path} ({error.strerror}); choose another --data-dir", "data_dir"
            ) from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another server is using {path}; give this one its own", "data_dir") from None
        self._lock.seek(0)
        self.last_replica = self._lock.read(64).decode(errors="replace")
        self._reserve = path / "reserve"
        self._reserve.unlink(missing_ok=True)

    def sign(self, replica: str) -> None:
        """The next server here then need not wait for this replica's lease to lapse."""
        with suppress(OSError):
            self._lock.truncate(0)
            self._lock.write(replica.encode())

    def close(self) -> None:
        with suppress(OSError):  # as much of it as fits
            self._reserve.write_bytes(bytes(RESERVE_BYTES))
        self._lock.close()
