"""What a stream's record holds besides its walk, and the session that another server makes of it."""

import hashlib
from dataclasses import replace

from pydantic import BaseModel

from worldreel.engine.driver.session import Session
from worldreel.engine.inputs.request import Request
from worldreel.engine.inputs.walk import Walk
from worldreel.engine.shapes import latent_frames, video_frames
from worldreel.server.live.options import StreamOptions
from worldreel.server.live.packets import REPLAY_CHUNKS


def digest(token: str) -> str:
    """Whoever can read the database should not be able to take a stream."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


class StreamDetails(BaseModel):
    """A stream's `details` in the database."""

    options: StreamOptions
    first_chunk: int
    tokens: int  # in a chunk
    period_s: float  # how long a chunk plays
    next_frame: int = 0  # that its viewer lacks, while it waits in the queue
    warnings: tuple[str, ...] = ()
    camera: str | None = None

    @classmethod
    def of(cls, session: Session, options: StreamOptions) -> "StreamDetails":
        request = session.request
        return cls(
            options=options,
            first_chunk=request.shown_from,
            tokens=session.demand.tokens,
            period_s=4 * session.chunk_frames / options.fps,
            next_frame=session.frames_given,
            warnings=request.warnings,
            camera=request.camera,
        )

    def session(self, session_id: str, request: Request, next_frame: int) -> Session:
        """It gives the walk's frames again from `next_frame`, or from as near as it can, and then goes on."""
        walk = request.walk
        assert walk is not None
        latent_frame = latent_frames(next_frame + 1) - 1  # which holds that frame
        wanted_chunk = latent_frame // walk.origin.preset.chunk_frames
        chunk = walk.chunks if next_frame == request.frames else self._nearest_chunk(walk, wanted_chunk)
        starts_inside_chunk = self.options.by_latent_frame and chunk == wanted_chunk and chunk < walk.chunks
        first_frame = video_frames(latent_frame) if starts_inside_chunk else None
        request = replace(request, shown_from=chunk, warnings=self.warnings, camera=self.camera)
        return Session(request, session_id, first_frame)

    def _nearest_chunk(self, walk: Walk, wanted: int) -> int:
        """A chunk can be given again if this stream gave it, and the walk still has the latents to restore it from."""
        restorable = walk.kept_states - walk.origin.restore_depth
        oldest = max(self.first_chunk, walk.chunks - min(REPLAY_CHUNKS, restorable))
        return min(max(wanted, oldest), walk.chunks)
