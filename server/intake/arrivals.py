"""Turns a client's fields and files into a checked request, a few at a time, because photographs are large."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.errors import InputError
from worldreel.engine.inputs.request import Request
from worldreel.server.config import ServerConfig
from worldreel.server.errors import Refusal
from worldreel.server.intake.params import VideoParams
from worldreel.server.intake.sources import Sources

MAX_ARRIVING = 64
MAX_DECODING = 2


class Intake:
    def __init__(self, config: ServerConfig, spec: ModelSpec) -> None:
        self._config, self._spec, self._sources = config, spec, Sources(config)
        self._arriving = 0
        self._decoding = asyncio.Semaphore(MAX_DECODING)

    @contextmanager
    def arrival(self) -> Iterator[None]:
        """Counts a request whose body is still on its way."""
        if self._arriving >= MAX_ARRIVING:
            raise Refusal(429, "queue_full", f"{MAX_ARRIVING} other requests are still being received")
        self._arriving += 1
        try:
            yield
        finally:
            self._arriving -= 1

    async def request(self, params: VideoParams, files: dict[str, bytes], image_field: str, endless: bool) -> Request:
        if named := params.image_source():
            if image_field in files:
                raise InputError(f"cannot be given together with the uploaded {image_field}", named[0])
            image_field = named[0]
            files = files | {image_field: await self._sources.image(named[1], image_field)}
        async with self._decoding:
            return await asyncio.to_thread(params.to_request, self._config, self._spec, files, image_field, endless)
