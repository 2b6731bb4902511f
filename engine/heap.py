"""When memory is collected, and when the C library gives it back to the system. Only glibc can be told that."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8

_libc = ctypes.CDLL(None)
_GLIBC = hasattr(_libc, "malloc_trim")


def keep_heap_small() -> None:
    """For the front end, before any thread starts: images go back to the system as soon as they are freed.

    Left alone, glibc keeps blocks as large as the largest that has been freed, and gives each thread a heap of its own.
    """
    if _GLIBC:
        _libc.mallopt(M_ARENA_MAX, 1)
        _libc.mallopt(M_MMAP_THRESHOLD, 128 * 2**10)


def reuse_freed_memory() -> None:
    """For a rank: keep freed blocks for the next layer. Faulting in fresh pages is a tenth of a small model's time."""
    if _GLIBC:
        _libc.mallopt(M_MMAP_THRESHOLD, 32 * 2**20)
        _libc.mallopt(M_TRIM_THRESHOLD, 256 * 2**20)


def give_back_freed_memory() -> None:
    if _GLIBC:
        _libc.malloc_trim(0)


@contextmanager
def lasting_objects() -> Iterator[None]:
    """For large imports: a fifth of torch's goes to collections that free next to nothing."""
    thresholds = gc.get_threshold()
    gc.set_threshold(0)
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(*thresholds)
