"""A clip as its client sees it."""

from dataclasses import dataclass, field
from typing import Any, Self

from worldreel.server.errors import shutting_down
from worldreel.server.record.schema import State
from worldreel.server.record.sessions import Row


@dataclass
class Job:
    """It is stored as its session's `details`, so these names are part of the database's format."""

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
    actions: str | None = None
    provenance: dict[str, Any] | None = None  # of the replica that makes it, with the clip's own preset

    @property
    def ended(self) -> bool:
        return self.status in ("completed", "failed")

    @classmethod
    def of(cls, row: Row) -> Self:
        """A replica that was lost could not bring the details up to date, so the row's state decides."""
        job = cls(**row.details)
        if row.state == State.QUEUED:
            job.status, job.progress = "queued", 0
        elif row.state == State.ENDED and not job.ended:
            job.status, job.error = "failed", shutting_down().body()
        return job
