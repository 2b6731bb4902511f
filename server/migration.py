"""Moves what earlier releases kept in the data folder into the record: `jobs.sqlite`, and the files in `walks/`.

Each session's objects are stored first, then its row is added, and only then is its old file removed. So after a kill
at any point, the next start finishes the work.
"""

import asyncio
import base64
import io
import json
import logging
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.errors import InputError
from worldreel.engine.files import PARTIAL_PATTERN
from worldreel.engine.inputs.camera import default_intrinsics, scaled_intrinsics
from worldreel.engine.inputs.controls import Controls, prompt_to_json
from worldreel.engine.inputs.prompt import Prompt, read_prompt
from worldreel.engine.inputs.walk import ChunkInputs, Origin, Walk, restore_depth
from worldreel.engine.inputs.walk_file import read_walk, write_walk
from worldreel.engine.ledger.database import DamagedDatabase, files_of, open_database
from worldreel.engine.shapes import parse_size
from worldreel.server.clips.job import Job
from worldreel.server.errors import Refusal
from worldreel.server.live.resume import StreamDetails
from worldreel.server.record import sessions, walks
from worldreel.server.record.outage import StorageFailure
from worldreel.server.record.records import Records
from worldreel.server.record.schema import State, now

log = logging.getLogger("worldreel.record")

# An empty file is what a server left that was killed as it made one.
JOBS_FORMATS = ["CREATE TABLE jobs (number, id, data); CREATE TABLE inputs (id, arrays)", "SELECT 1"]
JOURNAL_FORMATS = ["CREATE TABLE start (walk, notes)"]


async def migrate(records: Records, spec: ModelSpec) -> None:
    home = records.config.home
    try:
        await Migration(records, spec).run()
    except StorageFailure as error:
        raise InputError(f"cannot bring {home} up to date, and nothing is lost: {error}", "data_dir") from None


class Migration:
    def __init__(self, records: Records, spec: ModelSpec) -> None:
        self._config, self._database, self._store, self._spec = records.config, records.database, records.store, spec
        self._clips, self._walks = self._config.home / "clips", self._config.home / "walks"

    async def run(self) -> None:
        jobs_file = self._config.home / "jobs.sqlite"
        if jobs_file.exists():
            log.info("moving the clips and walks of an earlier release into the record")
            await self._move_jobs(jobs_file)
        for file in sorted(self._walks.glob("*.journal")):
            await self._move_journal(file)
        for file in sorted(self._walks.glob("*.walk")):
            await self._move_walk(file)
        for file in self._walks.glob(PARTIAL_PATTERN):
            file.unlink()
        with suppress(OSError):  # it is not there, or holds what could not be read
            self._walks.rmdir()

    async def _move_jobs(self, file: Path) -> None:
        with closing(open_database(file, JOBS_FORMATS)) as db:
            try:
                for (data,) in db.execute("SELECT data FROM jobs ORDER BY number").fetchall():
                    job = Job(**json.loads(data))
                    inputs = db.execute("SELECT arrays FROM inputs WHERE id = ?", (job.id,)).fetchone()
                    await self._move_job(job, inputs and inputs[0])
            except (sqlite3.DatabaseError, ValueError, TypeError) as error:
                raise DamagedDatabase(f"{file} is damaged ({error}); move it away to start with no clips") from error
        for unclaimed in self._clips.glob("sync_*.mp4"):
            unclaimed.unlink()
        await self._remove(*files_of(file))

    async def _move_job(self, job: Job, inputs: bytes | None) -> None:
        clip, walk = self._clips / f"{job.id}.mp4", self._walks / f"{job.id}.walk"
        in_place = self._store.folder is not None and self._store.folder.resolve() == self._config.home.resolve()
        if not await self._has(job.id):
            values = {"kind": "clip", "listed": True, "created_at": job.created_at}
            if not job.ended:
                values |= await self._store_queued(job, dict(np.load(io.BytesIO(inputs or b""))))
            if job.ended:
                values |= {"state": State.ENDED, "ended_at": job.completed_at, "expires_at": job.expires_at}
                values |= {"clip_bytes": job.bytes, "walk_bytes": await self._copy(walk, walks.start_key(job.id))}
                if not in_place:
                    await self._copy(clip, walks.clip_key(job.id))
            await self._database.run(sessions.add, job.id, values | {"details": vars(job)})
        await self._remove(walk, *([] if in_place else [clip]))

    async def _store_queued(self, job: Job, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
        spec, prompt = self._spec, read_prompt(self._spec, job.prompt)
        if "walk" in arrays:
            walk = read_walk(io.BytesIO(arrays.pop("walk").tobytes()))
        elif spec.answers_to(job.model):  # the first format had no walk, and did not say which preset a job had
            size, preset = parse_size(job.size), spec.preset
            lens = scaled_intrinsics(arrays["intrinsics"], size) if "poses" in arrays else default_intrinsics(size)
            start = size, job.seed, lens, arrays.pop("image", None), prompt, restore_depth(spec, preset)
            walk = Walk(Origin(spec.name, spec.fingerprint, preset, *start))
        else:
            job.status, job.error = (
                "failed",
                Refusal(409, "model_changed", f"the server no longer runs {job.model}").body(),
            )
            job.completed_at, job.expires_at = int(time.time()), int(time.time() + self._config.clip_ttl)
            return {}
        values = await self._store_start(job.id, walk, walks.pack_arrays(arrays), job.num_frames)
        return values | {"state": State.QUEUED, "movable": True, "controls": _controls(walk, prompt, True, 0)}

    async def _move_journal(self, file: Path) -> None:
        if not await self._has(file.stem):
            try:
                walk, notes = await asyncio.to_thread(_read_journal, file)
                values = _stream_values(walk, notes)
            except (sqlite3.Error, ValueError, KeyError) as error:
                return log.warning("%s cannot be resumed, and is left where it is: %s", file, error)
            walk.end_at(notes["frames"])
            values |= await self._store_start(file.stem, walk, base64.b64decode(notes["script"]), notes["frames"])
            values["expires_at"] = now() + self._config.restart_window
            await self._database.run(sessions.add, file.stem, values)
        await self._remove(*files_of(file))

    async def _move_walk(self, file: Path) -> None:
        if not await self._has(file.stem):
            ended_at = file.stat().st_mtime
            kind = {"walk": "walk", "session": "stream"}.get(file.stem.partition("_")[0], "clip")
            values = {"kind": kind, "state": State.ENDED, "created_at": ended_at, "ended_at": ended_at}
            values |= {"expires_at": ended_at + self._config.walk_ttl}
            values |= {"walk_bytes": await self._copy(file, walks.start_key(file.stem))}
            await self._database.run(sessions.add, file.stem, values)
        await self._remove(file)

    async def _store_start(self, session_id: str, walk: Walk, request: bytes, frames: int | None) -> dict[str, Any]:
        with walks.scratch_file(self._config.home) as file:
            await asyncio.to_thread(write_walk, file, walk)
            await self._put(walks.start_key(session_id), file)
        await self._put(walks.request_key(session_id), request)
        return {"fingerprint": walk.origin.fingerprint, "frame_limit": frames, "walk_bytes": walk.nbytes}

    async def _copy(self, file: Path, key: str) -> int | None:
        """Returns its size. None if it is not there."""
        if not file.exists():
            return None
        with file.open("rb") as content:
            await self._put(key, content)
        return file.stat().st_size

    async def _put(self, key: str, content: bytes | IO[bytes]) -> None:
        await self._store.put(key, content, sync=True)

    async def _has(self, session_id: str) -> bool:
        return await self._database.run(sessions.find, session_id) is not None

    async def _remove(self, *files: Path) -> None:
        if any(file.exists() for file in files):
            await self._database.sync()
        for file in files:
            file.unlink(missing_ok=True)


def _controls(walk: Walk, prompt: Prompt | None, scripted: bool, move_frame: int) -> dict[str, Any]:
    untouched = Controls(walk.prompt, None, walk.origin.preset.chunk_frames, walk.chunks).saved()
    return untouched | {"prompt": prompt_to_json(prompt), "scripted": scripted, "move_frame": move_frame}


def _stream_values(walk: Walk, notes: dict[str, Any]) -> dict[str, Any]:
    origin, first_chunk = walk.origin, notes["first_chunk"]
    chunk_frames = origin.preset.chunk_frames
    details = StreamDetails(
        options=notes["manner"],
        first_chunk=first_chunk,
        tokens=origin.grid.tokens * chunk_frames,
        period_s=4 * chunk_frames / notes["manner"]["fps"],
    )
    prompt = None if walk.chunks > first_chunk else Prompt(notes["prompt"]["text"], tuple(notes["prompt"]["ids"]))
    moves_made = max(walk.chunks * chunk_frames, 1) - max(first_chunk * chunk_frames, 1)  # frame 0 never moves
    return {
        "kind": "stream",
        "state": State.DETACHED,
        "resumable": True,
        "token_digest": notes["token_digest"],
        "details": details.model_dump(mode="json"),
        "controls": _controls(walk, prompt, not notes["steered"], moves_made),
    }


def _read_journal(file: Path) -> tuple[Walk, dict[str, Any]]:
    with closing(open_database(file, JOURNAL_FORMATS)) as db:
        if (start := db.execute("SELECT walk, notes FROM start").fetchone()) is None:
            raise ValueError("the stream was never stored")
        walk = read_walk(io.BytesIO(start[0]))
        changes, prompt = list(db.execute("SELECT * FROM prompts ORDER BY chunk DESC")), walk.prompt
        for chunk, *arrays, state in db.execute("SELECT * FROM strides LEFT JOIN states USING (chunk) ORDER BY chunk"):
            while changes and changes[-1][0] <= chunk:
                text, ids = json.loads(changes.pop()[1])
                prompt = Prompt(text, tuple(ids))
            motions, poses = (np.frombuffer(array).reshape(-1, 4, 4) for array in arrays)
            walk.add(ChunkInputs(motions, poses, prompt), state, chunk)
        return walk, json.loads(start[1])
