"""What clients and the log are told when the database or the store fails."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from worldreel.server.errors import Refusal

log = logging.getLogger("worldreel.record")


class StorageFailure(Refusal):
    """The record could not be read or written. Trying again later may work."""


class Away(StorageFailure):
    def __init__(self, service: str) -> None:
        super().__init__(503, "storage_unavailable", f"the server cannot reach its {service} just now")


class DiskFailure(StorageFailure):
    def __init__(self, cause: object) -> None:
        super().__init__(507, "storage_error", f"the server's disk is full or failing: {cause}")


@contextmanager
def disk_failures() -> Iterator[None]:
    """For work on the server's own scratch files."""
    try:
        yield
    except FileNotFoundError:
        raise  # an object of the store
    except OSError as error:
        raise DiskFailure(error.strerror) from None


class Outage:
    """Logs the start and the end of a service's trouble, and nothing in between."""

    def __init__(self, service: str, credentials: Iterable[str | None]) -> None:
        self._service = service
        self._credentials = sorted(filter(None, credentials), key=len, reverse=True)
        self.ongoing = False

    def describe(self, error: BaseException) -> str:
        """The first line of a library's error. Some quote the credentials that they were given."""
        text = str(error) or type(error).__name__
        for credential in self._credentials:
            text = text.replace(credential, "***")
        return text.splitlines()[0][:500]

    def begin(self, error: BaseException) -> None:
        if not self.ongoing:
            log.warning("the %s failed: %s", self._service, self.describe(error))
        self.ongoing = True

    def end(self) -> None:
        if self.ongoing:
            log.info("the %s works again", self._service)
        self.ongoing = False
