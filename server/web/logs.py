"""The server's log, which the ranks share. Whatever becomes of its reader, writing to it never waits or fails."""

import logging
import os
import queue
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar

request_id: ContextVar[str] = ContextVar("request_id", default="-")

MAX_UNREAD_BYTES = 4 * 2**20
FLUSH_S = 1


@contextmanager
def server_log() -> Iterator[None]:
    def label(record: logging.LogRecord) -> bool:
        record.request_id = request_id.get()
        return True

    # If a standard stream was closed, the next socket or database would take its number, and the log with it.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)
    handler = logging.StreamHandler() if sys.stderr else logging.NullHandler()
    handler.addFilter(label)
    logging.basicConfig(format="%(asctime)s %(levelname)s [%(request_id)s] %(message)s", handlers=[handler], force=True)
    with nullcontext() if stat.S_ISREG(os.fstat(2).st_mode) else relayed_stderr():  # a file has no reader to wait for
        yield


@contextmanager
def relayed_stderr() -> Iterator[None]:
    """Make standard error a pipe that is always read, and pass on as much as the real reader takes."""
    reader, (source, sink) = os.dup(2), os.pipe()
    os.dup2(sink, 2)
    os.close(sink)
    unread: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    taken = given = 0

    def take() -> None:
        nonlocal taken
        dropped = 0
        with open(source, "rb") as pipe:
            while text := pipe.read1():
                if taken - given > MAX_UNREAD_BYTES:
                    dropped += len(text)
                    continue
                if dropped:
                    text, dropped = b"\n%d bytes of this log were lost while it was not read\n" % dropped + text, 0
                taken += len(text)
                unread.put(text)
        unread.put(b"")

    def give() -> None:
        nonlocal given
        for text in iter(unread.get, b""):
            with suppress(OSError):
                os.write(reader, text)
            given += len(text)

    threading.Thread(target=take, name="log-take", daemon=True).start()
    (giving := threading.Thread(target=give, name="log-give", daemon=True)).start()
    try:
        yield
    finally:
        os.dup2(reader, 2)
        giving.join(FLUSH_S)
