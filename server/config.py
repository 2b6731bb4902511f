"""The server's options, on top of the engine's."""

import re
import socket
from pathlib import Path
from typing import ClassVar, Literal

from pydantic import Field, field_validator

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.config import EngineConfig
from worldreel.engine.errors import InputError


class ServerConfig(EngineConfig):
    logs_rank_output: ClassVar[bool] = True

    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on; 0 picks a free one.")
    root_path: str = Field("", description="The prefix that a proxy removes from each path, such as /worldreel.")
    log_format: Literal["text", "json"] = Field("text", description="json writes one object on each line.")
    max_queue: int = Field(32, ge=0, description="Requests that may wait, for each replica. More get 429.")
    max_watchers: int = Field(500, ge=0, description="Watchers of live streams on this replica. More get 429.")
    request_memory_mb: int = Field(640, ge=1, description="Memory for requests that arrive or wait. More get 429.")
    model_aliases: str = Field("", description="Other names that requests may give the model, with commas between.")
    max_frames: int = Field(14_400, ge=1, description="The longest clip, in frames.")
    api_key: str | None = Field(
        None, min_length=1, repr=False, description="A secret that requests must send. It opens everything."
    )
    allow_origins: str = Field("", description="Other web origins that may call, with commas between, or *.")
    image_hosts: str = Field("", description="Hosts that image URLs may name, with commas between.")
    file_root: Path | None = Field(None, description="The folder whose images and camera paths requests may name.")
    clip_ttl: float = Field(86_400, gt=0, description="Seconds for which a finished clip is kept.")
    clip_storage_gb: float = Field(20, gt=0, description="Beyond this total, the largest user's oldest clips expire.")
    walk_ttl: float = Field(3600, gt=0, description="Seconds for which an ended stream's or an uploaded walk is kept.")
    walk_storage_gb: float = Field(5, gt=0, description="Beyond this total, the largest user's oldest walks expire.")
    client_timeout: float = Field(30, gt=0, description="Seconds that a client may stall an upload or a stream.")
    resume_window: float = Field(30, gt=0, description="Seconds for which a dropped, resumable stream keeps its slot.")
    restart_window: float = Field(600, gt=0, description="Seconds after a restart in which a stream may be resumed.")
    fault_timeout: float = Field(600, gt=0, description="Seconds that a live stream waits for ranks to be replaced.")
    stream_timeout: float | None = Field(
        None, gt=0, description="End a live stream, with its rewinds, after this long (s)."
    )
    drain_timeout: float = Field(25, ge=0, description="Seconds that running work gets to finish after SIGTERM.")
    database: str | None = Field(
        None, repr=False, exclude=True, description="postgresql://..., for a fleet. By default SQLite in --data-dir."
    )
    store: str | None = Field(None, repr=False, description="s3://BUCKET/PREFIX or a folder. By default --data-dir.")
    advertise_url: str | None = Field(
        None, pattern=r"^https?://[^/@\s]+$", description="Where the other replicas reach this one (its host and port)."
    )
    admit: Literal["slots", "real-time"] = Field(
        "slots", description="real-time starts a live stream only where measured chunk times leave room for it."
    )
    replica: str | None = Field(
        None, pattern=r"^[a-z0-9-]{1,63}$", description="End ids and tickets with .NAME, for a router to read."
    )

    @field_validator("root_path")
    @classmethod
    def _check_root_path(cls, prefix: str) -> str:
        if not re.fullmatch(r"(/[\w.~@%+-]+)*/?", prefix, re.ASCII):
            raise InputError("must be a path such as /worldreel", "root_path")
        return prefix.rstrip("/")

    @property
    def aliases(self) -> list[str]:
        return self.model_aliases.replace(",", " ").split()

    @property
    def id_suffix(self) -> str:
        return "" if self.replica is None else f".{self.replica}"

    def url_for_peers(self, port: int) -> str:
        """A server that listens on every address gives that of its host name, which in a container is its own."""
        if self.advertise_url is not None:
            return self.advertise_url
        host = self.host
        if self.database is not None and host in ("", "0.0.0.0", "::"):
            try:
                host = str(socket.getaddrinfo(socket.gethostname(), port)[0][4][0])
            except OSError:
                raise InputError("is required, since this machine's name has no address", "advertise_url") from None
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def serves(self, spec: ModelSpec, name: str) -> bool:
        return spec.answers_to(name) or name in self.aliases


def listed(value: str) -> list[str]:
    return [item.rstrip("/").lower() for item in value.replace(",", " ").split()]
