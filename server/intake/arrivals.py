"""Turns a client's fields and files into a checked request, within the budget for requests."""

import io

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.errors import InputError
from worldreel.engine.inputs.image import count_pixels
from worldreel.engine.inputs.request import Request
from worldreel.engine.inputs.walk_file import read_walk
from worldreel.server.config import ServerConfig
from worldreel.server.intake.params import VideoParams
from worldreel.server.intake.sources import Sources
from worldreel.server.web.budget import HEAVY_BYTES, Budget, Claim, weight


class Intake:
    def __init__(self, config: ServerConfig, spec: ModelSpec) -> None:
        self._config, self._spec, self._sources = config, spec, Sources(config)
        self.budget = Budget(config.request_memory_mb * 10**6)

    async def request(self, params: VideoParams, files: dict[str, bytes], image_field: str, endless: bool) -> Request:
        with Claim(self.budget) as claim:
            if named := params.image_source():
                if image_field in files:
                    raise InputError(f"cannot be given together with the uploaded {image_field}", named[0])
                image_field = named[0]
                files = files | {image_field: await self._sources.image(named[1], image_field, claim.add)}
            # A small file can hold a huge picture. Counting its pixels limits how many such may wait to be decoded.
            size = sum(map(len, files.values()))
            pixels = await self.budget.work(count_pixels, files.get(image_field, b""), heavy=size > HEAVY_BYTES)
            claim.add(pixels)

            def check() -> tuple[Request, int]:
                walk = read_walk(io.BytesIO(files["walk"])) if "walk" in files else None
                request = params.to_request(self._config, self._spec, files, image_field, endless, walk)
                return request, weight(request) + len(files.get("walk", b""))

            request, kept = await self.budget.work(check, heavy=size + pixels > 2 * HEAVY_BYTES or "walk" in files)
        self.budget.keep(request, kept)
        return request
