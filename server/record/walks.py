"""How a walk is laid out in the record, and how it is read back.

A session's folder in the store has the walk that it started from, as a walk file. Each later chunk's inputs are a row
of the database, and its latents are part of an object that holds a run of chunks.
"""

import asyncio
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any

import numpy as np

from worldreel.engine.inputs.prompt import Prompt
from worldreel.engine.inputs.request import Request
from worldreel.engine.inputs.walk import ChunkInputs, Walk
from worldreel.engine.inputs.walk_file import read_walk, write_walk
from worldreel.server.record import sessions
from worldreel.server.record.database import Database
from worldreel.server.record.outage import disk_failures
from worldreel.server.record.store import Store

# A row has its prompt only if it changed, or at multiples of this. Old rows are forgotten up to such a multiple.
PROMPT_EVERY = 256
SPOOL_BYTES = 8 * 2**20
READS_AT_ONCE = 8


def folder_key(session_id: str) -> str:
    return f"sessions/{session_id}"


def start_key(session_id: str) -> str:
    return f"{folder_key(session_id)}/start.walk"


def request_key(session_id: str) -> str:
    return f"{folder_key(session_id)}/request.npz"


def latents_key(session_id: str, chunks: range) -> str:
    return f"{folder_key(session_id)}/latents-{chunks.start}-{chunks.stop}"


def clip_key(session_id: str) -> str:
    return f"clips/{session_id}.mp4"


def scratch_file(home: Path) -> IO[bytes]:
    """A file with no name. A small one stays in memory, so that it needs no room on the disk."""
    return SpooledTemporaryFile(SPOOL_BYTES, dir=str(home))


def input_rows(chunks: Sequence[tuple[int, ChunkInputs]], prompt: Prompt | None) -> Iterator[dict[str, Any]]:
    """`prompt` is that of the row before, if there is one."""
    for chunk, inputs in chunks:
        repeated = inputs.prompt == prompt and chunk % PROMPT_EVERY
        prompt = inputs.prompt
        yield {
            "chunk": chunk,
            "motions": inputs.motions.astype("<f8").tobytes(),
            "poses": inputs.poses.astype("<f8").tobytes(),
            "prompt": None if repeated else [prompt.text, prompt.ids],
        }


@dataclass(frozen=True)
class Start:
    """What a new session stores once: the walk that it starts from, and the rest of its request."""

    request: Request
    home: Path
    waits_for_latents: bool  # a queued clip's do. A stream's follow later, so that a rewind starts at once

    @cached_property
    def walk(self) -> Walk:
        return self.request.walk or Walk(self.request.origin)

    @property
    def latents(self) -> set[int]:
        """The chunks whose latents are in the walk file. One that has forgotten its middle is no use without."""
        return set(self.walk.states) if self.waits_for_latents or not self.walk.replays else set()

    async def store(self, store: Store, session_id: str) -> None:
        with scratch_file(self.home) as file, disk_failures():
            await asyncio.to_thread(write_walk, file, self.walk, bool(self.latents))
            arrays = await asyncio.to_thread(pack_arrays, self.request.to_arrays())
            await store.put(start_key(session_id), file, sync=self.waits_for_latents)
            await store.put(request_key(session_id), arrays, sync=self.waits_for_latents)


def pack_arrays(arrays: dict[str, Any]) -> bytes:
    np.savez_compressed(file := io.BytesIO(), **arrays)
    return file.getvalue()


class StoredWalk:
    """A walk that was read from the record. It can follow an owner that is still adding to it."""

    def __init__(self, database: Database, store: Store, session_id: str, start: Walk) -> None:
        self._database, self._store, self._id = database, store, session_id
        self.walk = start
        self.latents_in_start = set(start.states)
        self.runs: list[range] = []  # of chunks whose latents have an object
        self._prompt = start.prompt

    @classmethod
    async def read(cls, database: Database, store: Store, home: Path, row: sessions.Row) -> "StoredWalk":
        with scratch_file(home) as file:
            await store.download(start_key(row.id), file)
            stored = cls(database, store, row.id, await asyncio.to_thread(read_walk, file))
        if row.controls is not None:  # else it is a whole walk, as it was uploaded
            stored.walk.end_at(row.frame_limit)
            await stored.catch_up()
        return stored

    async def catch_up(self, only_with_latents: bool = False) -> int:
        """Add the chunks that the record has gained, and return how many were left out for lack of latents."""
        # Latents are stored after their inputs, so in this order every latent that is found has its inputs.
        found = [re.search(r"/latents-(\d+)-(\d+)$", key) for key in await self._store.keys(folder_key(self._id))]
        runs = [range(int(match[1]), int(match[2])) for match in found if match]
        rows = await self._database.run(sessions.read_inputs, self._id, self.walk.chunks)
        states = await self._read_latents([run for run in runs if run not in self.runs])
        self.runs = runs

        wanted = [row for row in rows if not only_with_latents or row.chunk <= max(states, default=-1)]
        await asyncio.to_thread(self._extend, wanted, states)
        return len(rows) - len(wanted)

    async def _read_latents(self, runs: list[range]) -> dict[int, bytes]:
        states: dict[int, bytes] = {}
        size = self.walk.origin.state_bytes

        async def read(run: range) -> None:
            with suppress(FileNotFoundError):  # its owner has just forgotten it
                data = await self._store.get(latents_key(self._id, run))
                if len(data) == size * len(run):  # a power cut may leave less, and then they are made again
                    states.update({chunk: data[index * size : (index + 1) * size] for index, chunk in enumerate(run)})

        for first in range(0, len(runs), READS_AT_ONCE):
            await asyncio.gather(*map(read, runs[first : first + READS_AT_ONCE]))
        return states

    def _extend(self, rows: Sequence[sessions.Row], states: dict[int, bytes]) -> None:
        origin = self.walk.origin
        if rows and rows[0].chunk > self.walk.chunks > origin.preset.sink_chunks:
            seeds = self.walk.seeds
            self.walk = self.walk.cut(origin.preset.sink_chunks)  # the rest of its start has been forgotten since
            self.walk.seeds = seeds
        for row in rows:
            if row.prompt is not None and (prompt := Prompt(row.prompt[0], tuple(row.prompt[1]))) != self._prompt:
                self._prompt = prompt
            motions = np.frombuffer(row.motions, "<f8").reshape(-1, *origin.action_shape)
            poses = np.frombuffer(row.poses, "<f8").reshape(-1, 4, 4)
            self.walk.add(ChunkInputs(motions, poses, self._prompt), states.pop(row.chunk, None), row.chunk)
        for chunk, state in states.items():
            if chunk in self.walk.inputs:
                self.walk.regain(chunk, state)
