"""The server's options, on top of the engine's."""

from pathlib import Path

from pydantic import Field

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.config import EngineConfig


class ServerConfig(EngineConfig):
    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on; 0 picks a free one.")
    max_queue: int = Field(32, ge=0, description="Requests that may wait for a slot. More get 429.")
    request_memory_mb: int = Field(640, ge=1, description="Memory for requests that arrive or wait. More get 429.")
    model_aliases: str = Field("", description="Other names that requests may give the model, with commas between.")
    max_frames: int = Field(14_400, ge=1, description="The longest clip, in frames.")
    api_key: str | None = Field(None, min_length=1, repr=False, description="Require this bearer token.")
    allow_origins: str = Field("", description="Other web origins that may call this server, with commas between.")
    image_hosts: str = Field("", description="Hosts that image URLs may name, with commas between.")
    file_root: Path | None = Field(None, description="The folder whose images and camera paths requests may name.")
    clip_ttl: float = Field(86_400, gt=0, description="Seconds for which a finished clip is kept.")
    clip_storage_gb: float = Field(20, gt=0, description="Beyond this total, the oldest finished clips expire early.")
    walk_ttl: float = Field(3600, gt=0, description="Seconds for which an ended stream's or an uploaded walk is kept.")
    walk_storage_gb: float = Field(5, gt=0, description="Beyond this total, the oldest stored walks expire early.")
    client_timeout: float = Field(30, gt=0, description="Seconds that a client may stall an upload or a stream.")
    resume_window: float = Field(30, gt=0, description="Seconds for which a dropped, resumable stream keeps its slot.")
    restart_window: float = Field(600, gt=0, description="Seconds after a restart in which a stream may be resumed.")
    fault_timeout: float = Field(600, gt=0, description="Seconds that a live stream waits for ranks to be replaced.")
    stream_timeout: float | None = Field(None, gt=0, description="End any live stream after this many seconds.")
    drain_timeout: float = Field(25, ge=0, description="Seconds that running work gets to finish after SIGTERM.")
    replica: str | None = Field(
        None, pattern=r"^[a-z0-9-]{1,63}$", description="End ids and tickets with .NAME, for a router to read."
    )

    @property
    def aliases(self) -> list[str]:
        return self.model_aliases.replace(",", " ").split()

    @property
    def id_suffix(self) -> str:
        return "" if self.replica is None else f".{self.replica}"

    def serves(self, spec: ModelSpec, name: str) -> bool:
        return spec.answers_to(name) or name in self.aliases


def listed(value: str) -> list[str]:
    return [item.rstrip("/").lower() for item in value.replace(",", " ").split()]
