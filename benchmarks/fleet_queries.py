"""The time of each transaction that a fleet repeats, as its table of sessions grows from 10,000 rows to 100,000.

    python benchmarks/fleet_queries.py

In a real PostgreSQL, 1,000 streams run on 250 replicas and 100 clips wait. 8,900 ended sessions are kept, and the rest
have expired, so that only their totals are left.
"""

import asyncio
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import sqlalchemy as sa

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.services import PostgreSQL
from worldreel.server.config import ServerConfig
from worldreel.server.record import retention, schema, sessions
from worldreel.server.record.records import Records
from worldreel.server.record.schema import State

REPLICAS, RUNNING, QUEUED, KEPT = 250, 1000, 100, 8900
SIZES = 10_000, 100_000
FAR = 1e10  # a time that never comes


def session(number: int) -> dict[str, Any]:
    row = {"id": f"s{number:07}", "kind": "clip", "created_at": number, "ended_at": number, "expires_at": FAR}
    row |= {"state": State.ERASED, "owner": None, "listed": False, "movable": True, "walk_bytes": None}
    row |= {"token_digest": None, "details": None}
    stored = {"details": {"prompt": "a lake " * 100}, "walk_bytes": 1}
    if number < RUNNING:
        owned = {"owner": f"r{number % REPLICAS}", "token_digest": f"t{number}"}
        return row | stored | owned | {"kind": "stream", "state": State.RUNNING}
    if number < RUNNING + QUEUED + KEPT:
        return row | stored | {"listed": True, "state": State.QUEUED if number < RUNNING + QUEUED else State.ENDED}
    return row


def fill(db: sa.Connection, numbers: range) -> None:
    if not numbers.start:
        facts = {"url": "", "fingerprint": "", "capacity": 4, "lease_until": FAR}
        facts["store_id"] = db.scalar(sa.select(schema.replicas.c.store_id))
        db.execute(schema.replicas.insert(), [{"id": f"r{number}", **facts} for number in range(REPLICAS)])
    db.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
    db.execute(schema.sessions.insert(), list(map(session, numbers)))
    db.exec_driver_sql("ANALYZE")


def store_chunk(db: sa.Connection) -> None:
    sessions.write(db, "s0000500", 0, {"frames": 12, "controls": {"chunk": 1}})
    sessions.add_inputs(db, "s0000500", [{"chunk": time.time_ns(), "motions": bytes(384), "poses": bytes(384)}])


def look_at_queue(db: sa.Connection) -> None:
    sessions.count(db, [State.QUEUED])
    sessions.wanting_successor(db, "r0", "", 32)
    assert sessions.queue_head(db, "r0", "", 32)


async def least_ms(transaction: Callable[[], Awaitable[object]]) -> float:
    times = []
    for _ in range(31):
        started = time.perf_counter()
        await transaction()
        times.append(1000 * (time.perf_counter() - started))
    return min(times)


async def measure(records: Records) -> None:
    run = records.database.run
    transactions = {
        "store a chunk's inputs": partial(run, store_chunk),
        "renew a lease": partial(records.renew, 4),
        "look at the queue": partial(run, look_at_queue),
        "check for room": partial(run, sessions.count, sessions.LIVE),
        "a place in the queue": partial(run, sessions.queue_positions, ["s0001050"]),
        "find a session": partial(run, sessions.find, "s0005000"),
        "find a resume token": partial(run, sessions.find_by_token, "t500"),
        "list a page of clips": partial(run, sessions.listed_clips, None, 21, True),
        "sweep": partial(retention.sweep, records.config, records.database, records.store, True),
    }
    await records.renew(4)
    columns = []
    for before, size in zip((0, *SIZES), SIZES, strict=False):
        await records.database.run_to_end(fill, range(before, size))
        columns.append([await least_ms(transaction) for transaction in transactions.values()])
    print(f"{'ms, with this many sessions':30}", *(f"{size:8}" for size in SIZES))
    for name, *times in zip(transactions, *columns, strict=True):
        print(f"{name:30}", *(f"{ms:8.1f}" for ms in times))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, PostgreSQL() as postgresql:
        records = Records(ServerConfig(data_dir=folder, database=postgresql.url()), "", "")
        asyncio.run(measure(records))
        records.database.close()


if __name__ == "__main__":
    main()
