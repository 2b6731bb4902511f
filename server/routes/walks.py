"""Walks over HTTP: download a session's, upload one, and extend a clip from its own."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Annotated

from fastapi import APIRouter, Query, Request
from pydantic import Field
from starlette.responses import Response, StreamingResponse

from worldreel.engine.errors import InputError
from worldreel.engine.inputs.walk_file import MAX_WALK_BYTES
from worldreel.server.access.callers import API_KEY, PLAY, Caller, allow, caller_of
from worldreel.server.access.reach import check_reach
from worldreel.server.clips.job import Job
from worldreel.server.errors import Refusal
from worldreel.server.intake.forms import read_body
from worldreel.server.intake.message import Message
from worldreel.server.intake.params import VideoParams
from worldreel.server.routes.schema import fails, sends, takes, takes_file
from worldreel.server.routes.videos import VideoObject, video_object
from worldreel.server.service import Service, service_of
from worldreel.server.web.incoming import MAX_BODY_BYTES, incoming_of

router = APIRouter(prefix="/v1", tags=["walks"])

EXTENSION_FILES = {"video": MAX_BODY_BYTES}
PIECE_BYTES = 2**20


@dataclass
class StoredWalk:
    """Give `id` as the `walk` of a clip or a stream."""

    id: str
    chunks: int
    chunk_frames: int
    num_frames: int
    size: str
    seed: int
    prompt: str


class VideoReference(Message):
    id: str


class Extension(VideoParams):
    video: VideoReference | None = Field(None, description="A finished clip. Or upload its MP4 under this name.")


@router.get(
    "/sessions/{session_id}/walk", response_class=Response, responses=sends("application/zip") | fails(429, 507)
)
@allow(API_KEY, PLAY)
async def download_walk(
    request: Request, session_id: str, at: Annotated[int | None, Query(ge=0)] = None, latents: bool = True
) -> Response:
    """The walk of a clip or a stream, live or lately ended, up to chunk `at`."""
    file = await service_of(request).walks.export(session_id, at, latents)
    headers = {"Content-Length": str(file.tell()), "Content-Disposition": f'attachment; filename="{session_id}.walk"'}
    return StreamingResponse(_pieces(file), media_type="application/zip", headers=headers)


def _pieces(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        while piece := file.read(PIECE_BYTES):
            yield piece


@router.post("/sessions", openapi_extra=takes_file(), responses=fails(507))
@allow(API_KEY, PLAY)
async def upload_walk(request: Request, any_model: bool = False, user: str | None = None) -> StoredWalk:
    """Keep a .walk file for a while, for clips and streams to start from. Another model's can only be replayed."""
    caller, incoming = caller_of(request).acting_for(user), incoming_of(request)
    incoming.limit = MAX_WALK_BYTES
    with incoming.arrival():
        name, walk = await service_of(request).walks.add(request.stream(), any_model, **caller.columns)
    origin = walk.origin
    frames = origin.preset.chunk_frames
    return StoredWalk(name, walk.chunks, frames, walk.frames, str(origin.size), walk.seed, walk.prompt.text)


@router.post("/videos/extensions", openapi_extra=takes(Extension, EXTENSION_FILES), responses=fails(404, 507))
@allow(API_KEY, PLAY)
async def extend_video(request: Request) -> VideoObject:
    """Queue a clip that is a finished one with `seconds` more."""
    service = service_of(request)
    await service.queue.check_room()
    with incoming_of(request).arrival():
        params, files = await read_body(request, Extension, EXTENSION_FILES)
        if params.walk is not None:
            raise InputError("cannot be given here, where video names the walk", "walk")
        caller = caller_of(request).acting_for(params.user)
        source = await _source(service, caller, params.video, files.get("video"))
        fps = params.fps if "fps" in params.model_fields_set else source.fps
        params = params.model_copy(update={"walk": source.id, "fps": fps})
        checked = await service.intake.request(caller, params, {}, "input_reference", endless=False)
        if checked.frames == source.num_frames:
            raise InputError("is required: how much to add", "seconds")
        return await video_object(await service.clips.submit(caller, checked, fps, listed=True), service)


async def _source(service: Service, caller: Caller, reference: VideoReference | None, upload: bytes | None) -> Job:
    """OpenAI's SDKs can send a video only as a file, so an upload is recognised by its bytes."""
    if (reference is None) == (upload is None):
        raise InputError("give a clip's id as video[id], or its MP4 file", "video")
    if reference is None:
        job = await service.clips.with_content(caller.only_user, upload or b"")
    else:
        await check_reach(service.records, caller, reference.id, "video")
        job = await service.clips.find(reference.id)
    if job is not None and job.status == "completed":
        return job
    message = "video: is not a finished clip of this server; only those can be extended, until they expire"
    raise Refusal(404, "not_found", message, "video")
