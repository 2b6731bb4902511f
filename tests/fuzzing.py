"""Seeded damage to files, and the caps on time and memory under which a reader must take it."""

import time
import tracemalloc
from contextlib import contextmanager

INSERTS = [b"\xff" * 8, b"", b"\n", b" ", b"0", b"-", b"9999999", b"e308", b"e-320", b"nan", b"#", b'"', b"\\"]
RUNS = [b"q", b"qw ", b"[", b"[0],", b"0", b"1a", b" ", b", ", b"\n", b"#\n", b"(", b'\\"', b"-"]
ODD_VALUES = [None, True, "", "x", "16x16", "\ud800", [], {}, [[]], [0] * 600, 0, 1, -1, 2**31, 10**30, 10**400]
ODD_VALUES += [1e-320, 1e308, float("nan")]


def damaged(data, rng, within=200):
    """With bytes replaced, cut or repeated. Half of the changes fall `within` the first bytes, where headers are."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(min(len(data), rng.choice([within, len(data)])) + 1)
        insert = rng.choice([rng.randbytes(1), *INSERTS])
        if rng.random() < 0.1:  # a long run shows any step that is not linear
            insert = rng.choice([bytes(data[at : at + 2]), *RUNS]) * 2000
        data[at : at + rng.choice([0, 1, 1, 8, 10**6])] = insert
    return bytes(data)


def altered(value, rng):
    """Valid JSON, with one value at any depth replaced."""
    if not isinstance(value, dict | list) or rng.random() < 0.15:
        return rng.choice(ODD_VALUES)
    key = rng.choice(list(value)) if isinstance(value, dict) else rng.randrange(len(value))
    copy = value.copy()
    copy[key] = altered(value[key], rng)
    return copy


@contextmanager
def capped(seconds=2, mebibytes=16):
    """The time is this thread's CPU time, so a busy machine does not count. A usual file takes milliseconds."""
    tracemalloc.start()
    started = time.thread_time()
    try:
        yield
        assert time.thread_time() - started < seconds
        assert tracemalloc.get_traced_memory()[1] < mebibytes * 2**20
    finally:
        tracemalloc.stop()
