"""The server's log. Whatever becomes of its reader, writing to it never waits or fails."""

import json
import logging
import os
import queue
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime

from worldreel.server.context import request_id, session_id

MAX_UNREAD_LINES = 30_000
FLUSH_S = 1


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"{self.formatTime(record)} {record.levelname} [{request_id.get()}] {super().format(record)}"


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "message": super().format(record),
            "logger": record.name,
            "request_id": None if request_id.get() == "-" else request_id.get(),
            "session_id": session_id.get(),
        }
        return json.dumps(fields)


class BackgroundHandler(logging.Handler):
    """Writes to standard error from a thread. Unlike `logging`'s QueueListener, it can stop while nobody reads."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._lost = 0
        self._writer = threading.Thread(target=self._write, name="log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() >= MAX_UNREAD_LINES:
            self._lost += 1
            return
        if self._lost:
            notice = f"{self._lost} lines of this log were lost while it was not read"
            fields = {"name": "worldreel.server", "levelname": "WARNING", "msg": notice}
            self._lines.put(self.format(logging.makeLogRecord(fields)))
            self._lost = 0
        try:
            self._lines.put(self.format(record))
        except Exception:
            self.handleError(record)

    def close(self) -> None:
        self._lines.put(None)
        self._writer.join(FLUSH_S)
        super().close()

    def _write(self) -> None:
        for line in iter(self._lines.get, None):
            with suppress(OSError):  # the reader has gone
                os.write(2, f"{line}\n".encode(errors="backslashreplace"))


@contextmanager
def server_log(as_json: bool = False) -> Iterator[None]:
    # If a standard stream was closed, the next socket or database would take its number, and the log with it.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)
    with closing(BackgroundHandler()) as handler:
        handler.setFormatter(JsonFormatter() if as_json else TextFormatter())
        logging.basicConfig(handlers=[handler], force=True)
        logging.captureWarnings(True)
        try:
            yield
        finally:
            logging.root.removeHandler(handler)
