"""How a viewer wants its stream."""

from typing import Any

from pydantic import BaseModel

from worldreel.server.live.pacing import PacingOptions


class StreamOptions(BaseModel):
    """A stream's record holds these, so their names are part of the database's format."""

    fps: int
    format: str = "raw"
    by_latent_frame: bool = False
    by_clock: bool = False  # paced by the clock, even though it has a length
    lockstep: bool = False
    group: str | None = None
    latents: bool = False
    pacing: PacingOptions | None = None
    resumable: bool = False
    echoed: dict[str, Any] = {}  # the fields that started it
