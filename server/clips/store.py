"""Jobs in SQLite, each with its inputs until it has ended, so that a restart can run it again."""

import io
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from worldreel.engine.inputs.request import Request
from worldreel.engine.inputs.trajectory import Trajectory
from worldreel.engine.ledger.database import open_database
from worldreel.engine.shapes import parse_size

MIGRATIONS = [
    """
    CREATE TABLE jobs (number INTEGER PRIMARY KEY, id TEXT UNIQUE NOT NULL, data TEXT NOT NULL);
    CREATE TABLE inputs (id TEXT PRIMARY KEY, arrays BLOB NOT NULL)
    """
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

    @property
    def ended(self) -> bool:
        return self.status in ("completed", "failed")


class JobStore:
    """Blocks on the disk: use it from one worker thread."""

    def __init__(self, folder: Path) -> None:
        self._db = open_database(folder / "jobs.sqlite", MIGRATIONS)

    def jobs(self) -> list[Job]:
        return [Job(**json.loads(data)) for (data,) in self._db.execute("SELECT data FROM jobs ORDER BY number")]

    def add(self, job: Job, request: Request) -> None:
        arrays: dict[str, Any] = {"keys": np.array(request.keys, dtype=str)}
        if request.image is not None:
            arrays["image"] = request.image
        if request.trajectory is not None:
            arrays |= vars(request.trajectory)
        file = io.BytesIO()
        np.savez(file, **arrays)
        with self._db:
            self._db.execute("INSERT INTO jobs VALUES (NULL, ?, ?)", (job.id, json.dumps(vars(job))))
            self._db.execute("INSERT INTO inputs VALUES (?, ?)", (job.id, file.getvalue()))

    def request(self, job: Job) -> Request:
        (blob,) = self._db.execute("SELECT arrays FROM inputs WHERE id = ?", (job.id,)).fetchone()
        arrays = dict(np.load(io.BytesIO(blob)))
        trajectory = Trajectory(arrays["poses"], arrays["intrinsics"]) if "poses" in arrays else None
        size, keys = parse_size(job.size), arrays["keys"].tolist()
        return Request(job.prompt, size, job.seed, job.num_frames, arrays.get("image"), keys, trajectory)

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
