"""Turns a client's fields and files into a checked request, within the budget for requests."""

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.errors import InputError
from worldreel.engine.inputs.image import count_pixels
from worldreel.engine.inputs.request import Request
from worldreel.server.access.callers import API_KEY, Caller
from worldreel.server.access.reach import check_reach
from worldreel.server.intake.option_fields import IMAGES_FIELDS, WALK_FIELDS, uploaded_walks
from worldreel.server.intake.params import VideoParams
from worldreel.server.intake.sources import Sources
from worldreel.server.record.records import Records
from worldreel.server.walks import Walks
from worldreel.server.web.budget import HEAVY_BYTES, Budget, Claim

HEAVY_PIXELS = 2_000_000


class Intake:
    def __init__(self, records: Records, spec: ModelSpec, walks: Walks, budget: Budget) -> None:
        self._records, self._spec, self._walks, self._budget = records, spec, walks, budget
        self._config_for_tokens = records.config.model_copy(update={"file_root": None})  # its files are not theirs

    async def request(
        self, caller: Caller, params: VideoParams, files: dict[str, bytes], image_field: str, endless: bool
    ) -> Request:
        config = self._records.config if caller.role is API_KEY else self._config_for_tokens
        with Claim(self._budget) as claim:
            if named := params.image_source():
                if image_field in files:
                    raise InputError(f"cannot be given together with the uploaded {image_field}", named[0])
                image_field = named[0]
                files = files | {image_field: await Sources(config).image(named[1], image_field, claim.add)}
            stored = {}
            for field in WALK_FIELDS:
                if getattr(params, field) is not None:
                    if field in files:
                        raise InputError("was sent twice", field)
                    await check_reach(self._records, caller, getattr(params, field), field)
                    stored[field] = await self._walks.get(getattr(params, field))
                    claim.add(stored[field].nbytes)
            # A small file can hold a huge picture. Counting its pixels limits how many such may wait to be decoded.
            image = files.get(image_field, b"")
            pixels = await self._budget.work(count_pixels, image, heavy=len(image) > HEAVY_BYTES)
            claim.add(pixels)

            def check() -> tuple[Request, int]:
                walks = stored | uploaded_walks(files)
                request = params.to_request(config, self._spec, files, image_field, endless, walks)
                return request, request.nbytes  # measured here, since a long script takes a while

            # A walk, a camera path or a list of images can also unpack to far more than its file.
            packed = [params.trajectory, params.poses, params.extra.action_path]
            packed += [getattr(params, field) for field in IMAGES_FIELDS]
            unpacks = bool(files.keys() - {image_field}) or any(value is not None for value in packed)
            request, size = await self._budget.work(check, heavy=unpacks or pixels > HEAVY_PIXELS)
        self._budget.check_room(size)
        return request
