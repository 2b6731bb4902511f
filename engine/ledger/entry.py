"""A chunk's row while it is still being filled in, by the ranks' thread and by whoever delivers its frames."""

import threading
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from worldreel.engine.ledger.rows import Row, Run, complete_row
from worldreel.engine.ledger.store import Ledger
from worldreel.engine.link.messages import Done


class LedgerEntry:
    """Safe from any thread. Each change replaces `row` with a copy, and the copies are stored in that order."""

    def __init__(self, row: Row, run: Run, ledger: Ledger) -> None:
        self.row, self.run, self._ledger = row, run, ledger
        self.committed: Future[Row] = Future()
        self._stored = False
        self._lock = threading.Lock()

    def update(self, **fields: Any) -> Row:
        with self._lock:
            self.row = replace(self.row, **fields)
            if self._stored:
                self._ledger.put(self.row)
            return self.row

    def commit(self, times: list[Done] | None) -> Row:
        """Add each rank's times and store the row. Ranks that were lost in the commit leave no times."""
        try:
            with self._lock:
                if times is not None:
                    row = replace(self.row)
                    complete_row(row, self.run, times)
                    self.row = row
                self._stored = True
                self._ledger.put(self.row)
        finally:
            self.committed.set_result(self.row)
        return self.row
