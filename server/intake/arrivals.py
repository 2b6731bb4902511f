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
from worldreel.server.walks.store import Walks
from worldreel.server.web.budget import HEAVY_BYTES, Budget, Claim, weight

HEAVY_PIXELS = 2_000_000


class Intake:
    def __init__(self, config: ServerConfig, spec: ModelSpec, walks: Walks, budget: Budget) -> None:
        self._config, self._spec, self._walks, self._budget = config, spec, walks, budget
        self._sources = Sources(config)

    async def request(self, params: VideoParams, files: dict[str, bytes], image_field: str, endless: bool) -> Request:
        with Claim(self._budget) as claim:
            if named := params.image_source():
                if image_field in files:
                    raise InputError(f"cannot be given together with the uploaded {image_field}", named[0])
                image_field = named[0]
                files = files | {image_field: await self._sources.image(named[1], image_field, claim.add)}
            stored = None
            if params.walk is not None:
                if "walk" in files:
                    raise InputError("was sent twice", "walk")
                stored = await self._walks.get(params.walk)
                claim.add(stored.nbytes)
            # A small file can hold a huge picture. Counting its pixels limits how many such may wait to be decoded.
            image = files.get(image_field, b"")
            pixels = await self._budget.work(count_pixels, image, heavy=len(image) > HEAVY_BYTES)
            claim.add(pixels)

            def check() -> tuple[Request, int]:
                walk = read_walk(io.BytesIO(files["walk"])) if "walk" in files else stored
                request = params.to_request(self._config, self._spec, files, image_field, endless, walk)
                return request, weight(request) + (request.walk.nbytes if request.walk else 0)

            # A walk or a camera path can also unpack to far more than its file.
            paths = params.trajectory, params.poses, params.extra.action_path
            unpacks = bool(files.keys() - {image_field}) or any(path is not None for path in paths)
            request, size = await self._budget.work(check, heavy=unpacks or pixels > HEAVY_PIXELS)
        self._budget.keep(request, size)
        return request
