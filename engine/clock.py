"""The clock for every timeout in the front end. It leaves out the time for which the process was paused.

`docker pause`, Ctrl-Z or a virtual machine's migration stops the ranks too, and keeps clients from being heard. By
the system's clock, all of them would seem to have timed out. No system says that it paused a process, so the sign is
a gap between two readings: whoever waits by this clock must read it at least once a second.
"""

import threading
import time

PAUSE_S = 2.0

_lock = threading.Lock()
_read_at = time.monotonic()
_paused_s = 0.0


def now() -> float:
    """Seconds from an arbitrary start. Any thread may call it."""
    global _read_at, _paused_s
    with _lock:
        previous, _read_at = _read_at, time.monotonic()
        if _read_at - previous > PAUSE_S:
            _paused_s += _read_at - previous
        return _read_at - _paused_s


def paused_s() -> float:
    """All the time that `now` has left out."""
    return _paused_s
