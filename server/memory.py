"""Gives the memory of ended requests back to the system."""

import asyncio
import ctypes
import gc
from typing import NoReturn

EVERY_S = 5


async def release_memory() -> NoReturn:
    """Tracebacks tie images and frames into cycles, which Python collects by their number and not their size."""
    gc.freeze()  # so that a collection does not walk the imported modules, and stall every stream meanwhile
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # glibc keeps what is freed, until it is asked
    while True:
        await asyncio.sleep(EVERY_S)
        gc.collect()
        if trim is not None:
            await asyncio.to_thread(trim, 0)
