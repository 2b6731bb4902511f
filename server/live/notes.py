"""What is stored beside a resumable stream's walk, so that the next server can carry on with it."""

import base64
import hashlib
import io
from dataclasses import replace
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.driver.session import Session
from worldreel.engine.inputs.controls import Controls, Move
from worldreel.engine.inputs.prompt import Prompt
from worldreel.engine.inputs.request import Request
from worldreel.engine.inputs.walk import Walk
from worldreel.engine.shapes import latent_frames, video_frames
from worldreel.server.live.outbox import REPLAY_CHUNKS
from worldreel.server.live.stream import Manner


def digest(token: str) -> str:
    """Whoever can read the data folder should not be able to take a stream."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


class Notes(BaseModel):
    version: Literal[1] = 1
    token_digest: str = ""
    manner: Manner
    prompt: Prompt
    frames: int | None
    first_chunk: int
    script: str  # the request's arrays, as .npz in base64
    steered: bool = False  # live input has replaced the script's moves

    @classmethod
    def of(cls, request: Request, manner: Manner) -> Self:
        np.savez_compressed(file := io.BytesIO(), **request.to_arrays())
        script = base64.b64encode(file.getvalue()).decode()
        return cls(
            manner=manner, prompt=request.prompt, frames=request.frames, first_chunk=request.shown_from, script=script
        )

    def session(self, name: str, spec: ModelSpec, walk: Walk, next_frame: int) -> Session:
        """It gives the walk's frames again from `next_frame`, or from as near as it can, and then goes on."""
        chunk_frames, prompt = walk.origin.preset.chunk_frames, self.prompt
        latent_frame = latent_frames(next_frame + 1) - 1
        oldest = walk.chunks - min(REPLAY_CHUNKS, walk.kept_states - walk.origin.restore_depth)
        chunk = min(max(latent_frame // chunk_frames, self.first_chunk, oldest), walk.chunks)
        if walk.chunks > self.first_chunk:
            prompt = walk.prompt
        arrays = dict(np.load(io.BytesIO(base64.b64decode(self.script))))
        request = replace(Request.from_arrays(arrays, spec, walk, prompt, self.frames or 0), frames=self.frames)
        session = Session(replace(request, shown_from=walk.chunks if next_frame == self.frames else chunk), name)
        if self.manner.by_latent_frame and session.made == latent_frame // chunk_frames < walk.chunks:
            session.frames_given = video_frames(latent_frame)
        script = request.script()
        done = max(walk.chunks * chunk_frames, 1) - max(self.first_chunk * chunk_frames, 1)
        rest = None if self.steered or script.move is None else _after(script.move, done)
        session.controls = Controls(prompt, replace(script, move=rest), chunk_frames, walk.chunks, walk.pose)
        return session


def _after(move: Move, done: int) -> Move:
    frames = None if move.frames is None else max(0, move.frames - done)
    return Move(lambda rig, frame: move.step(rig, frame + done), frames)
