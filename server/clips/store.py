"""Jobs in SQLite, each with its inputs until it has ended, so that a restart can run it again."""

import io
import json
import sqlite3
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.errors import InputError
from worldreel.engine.inputs.camera import default_intrinsics, scaled_intrinsics
from worldreel.engine.inputs.prompt import read_prompt
from worldreel.engine.inputs.request import Request
from worldreel.engine.inputs.walk import Origin, Walk, restore_depth
from worldreel.engine.inputs.walk_file import read_walk, write_walk
from worldreel.engine.ledger.database import DamagedDatabase, open_database
from worldreel.engine.shapes import Size, parse_size
from worldreel.server.errors import Refusal

MIGRATIONS = [
    """
    CREATE TABLE jobs (number INTEGER PRIMARY KEY, id TEXT UNIQUE NOT NULL, data TEXT NOT NULL);
    CREATE TABLE inputs (id TEXT PRIMARY KEY, arrays BLOB NOT NULL)
    """,
    "SELECT 1",  # format 2 has the same tables, and a walk among each job's inputs
]


@dataclass
class Job:
    id: str
    model: str
    prompt: str
    size: str
    num_frames: int
    fps: int
    seed: int
    created_at: int
    warnings: list[str] = field(default_factory=list)
    status: str = "queued"
    progress: int = 0
    attempts: int = 0
    completed_at: int | None = None
    expires_at: int | None = None
    error: dict[str, Any] | None = None
    bytes: int = 0
    inference_time_s: float | None = None
    stage_durations: dict[str, float] = field(default_factory=dict)
    peak_memory_mb: float | None = None
    prompts: list[dict[str, Any]] = field(default_factory=list)
    camera: str | None = None
    intrinsics: list[float] | None = None

    @property
    def ended(self) -> bool:
        return self.status in ("completed", "failed")


class JobStore:
    """Blocks on the disk: use it from one worker thread."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / "jobs.sqlite"
        self._db = open_database(self._file, MIGRATIONS)

    def jobs(self) -> list[Job]:
        try:
            self._db.execute("SELECT count(*) FROM inputs").fetchone()
            return [Job(**json.loads(data)) for (data,) in self._db.execute("SELECT data FROM jobs ORDER BY number")]
        except (sqlite3.DatabaseError, ValueError, TypeError) as error:
            raise DamagedDatabase(f"{self._file} is damaged ({error}); move it away to start with no clips") from error

    def add(self, job: Job, request: Request) -> None:
        """Its start is stored as a walk, so that it is made as it was accepted, whatever the next server's options."""
        write_walk(walk := io.BytesIO(), request.walk or Walk(request.origin))
        np.savez(file := io.BytesIO(), walk=np.frombuffer(walk.getbuffer(), np.uint8), **request.to_arrays())
        with self._db:
            self._db.execute("INSERT INTO jobs VALUES (NULL, ?, ?)", (job.id, json.dumps(vars(job))))
            self._db.execute("INSERT INTO inputs VALUES (?, ?)", (job.id, file.getvalue()))

    def request(self, job: Job, spec: ModelSpec, largest: Size) -> Request:
        (blob,) = self._db.execute("SELECT arrays FROM inputs WHERE id = ?", (job.id,)).fetchone()
        arrays, prompt = dict(np.load(io.BytesIO(blob))), read_prompt(spec, job.prompt)
        if "walk" in arrays:
            walk = read_walk(io.BytesIO(arrays["walk"]))
        else:  # format 1 did not say which preset a job had
            size, preset = parse_size(job.size), spec.preset
            lens = scaled_intrinsics(arrays["intrinsics"], size) if "poses" in arrays else default_intrinsics(size)
            start = size, job.seed, lens, arrays.get("image"), prompt, restore_depth(spec, preset)
            walk = Walk(Origin(spec.name, spec.fingerprint, preset, *start))
        try:
            walk.check_fits(spec, largest)
        except InputError as error:
            raise Refusal(409, "model_changed", f"the server's options have changed: the clip {error.reason}") from None
        return Request.from_arrays(arrays, spec, walk, prompt, job.num_frames)

    def update(self, job: Job) -> None:
        with self._db:
            self._db.execute("UPDATE jobs SET data = ? WHERE id = ?", (json.dumps(vars(job)), job.id))
            if job.ended:
                self._db.execute("DELETE FROM inputs WHERE id = ?", (job.id,))

    def delete(self, job: Job) -> None:
        with self._db:
            self._db.execute("DELETE FROM jobs WHERE id = ?", (job.id,))
            self._db.execute("DELETE FROM inputs WHERE id = ?", (job.id,))

    def close(self) -> None:
        self._db.close()


def storage_error(error: Exception, what: str) -> Refusal:
    return Refusal(507, "storage_error", f"the server could not store the {what}: {getattr(error, 'strerror', error)}")
