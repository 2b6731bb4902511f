"""Gives the memory of ended requests back to the system."""

import asyncio
import ctypes
import gc
from typing import NoReturn

EVERY_S = 5
M_ARENA_MAX = -8

_libc = ctypes.CDLL(None)
_GLIBC = hasattr(_libc, "malloc_trim")  # which keeps what is freed, until it is asked


def share_one_heap() -> None:
    """Call before any thread starts. Each would get a heap of its own, whose end is never given back."""
    if _GLIBC:
        _libc.mallopt(M_ARENA_MAX, 1)


async def release_memory() -> NoReturn:
    """Tracebacks tie images and frames into cycles, which Python collects by their number and not their size."""
    gc.freeze()  # so that a collection does not walk the imported modules, and stall every stream meanwhile
    while True:
        await asyncio.sleep(EVERY_S)
        gc.collect()
        if _GLIBC:
            await asyncio.to_thread(_libc.malloc_trim, 0)
