"""Clips over HTTP: the OpenAI Videos API, and a route that waits."""

import asyncio
import io
import json
from dataclasses import dataclass, replace
from typing import IO, Annotated, Literal
from urllib.parse import quote

import av
from fastapi import APIRouter, Query, Request
from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from worldreel.server.access.callers import API_KEY, PLAY, allow, caller_of
from worldreel.server.clips.job import Job
from worldreel.server.clips.jobs import Clips
from worldreel.server.errors import Refusal
from worldreel.server.intake.forms import FILE_LIMITS, read_body
from worldreel.server.intake.option_fields import WALK_FIELDS
from worldreel.server.intake.params import VideoParams
from worldreel.server.record.outage import disk_failures
from worldreel.server.record.walks import clip_key, scratch_file
from worldreel.server.routes.schema import fails, sends, takes
from worldreel.server.routes.stored import stored_response
from worldreel.server.service import Service, service_of
from worldreel.server.web.incoming import MAX_BODY_BYTES, incoming_of

router = APIRouter(prefix="/v1/videos", tags=["videos"])

CLIP_FILES = FILE_LIMITS | dict.fromkeys(WALK_FIELDS, MAX_BODY_BYTES)
CLIP_BODY = takes(VideoParams, CLIP_FILES, example={"prompt": "a lake", "actions": "w*3"})
CONTENT = sends("video/mp4", "image/webp", ranges=True)
FAILURE_STATUS = {"shutting_down": 503, "session_ended": 409, "token_revoked": 401}
SYNC_HEADERS = {
    "X-Session-Id": "Names the clip in the ledger",
    "X-Model": "The model's id",
    "X-Seed": "The seed that was used",
    "X-Size": "WIDTHxHEIGHT",
    "X-Inference-Time-S": "Seconds that the clip took",
    "X-Stage-Durations": "Seconds in each stage, as JSON",
    "X-Peak-Memory-MB": "The most memory that a rank held",
    "X-Prompt-Frames": "The frame at which each prompt began, as JSON",
    "X-Intrinsics": "fx, fy, cx and cy, as JSON",
    "X-Provenance": "The model, preset, precision, decoder and version that made it, as JSON",
    "X-Camera": "What a camera file was taken for, as JSON",
    "X-Warnings": "A list of strings, as JSON",
}


@dataclass(kw_only=True)
class VideoObject(Job):
    """OpenAI's video object, with what the clip took. `content_url` needs no API key or token, and expires."""

    object: Literal["video"]
    seconds: str
    remixed_from_video_id: None
    queue_position: int | None
    content_url: str | None
    num_outputs: int = 1  # SGLang's benchmark counts by this


@dataclass
class VideoPage:
    object: Literal["list"]
    data: list[VideoObject]
    first_id: str | None
    last_id: str | None
    has_more: bool


@dataclass
class Deletion:
    id: str
    object: Literal["video.deleted"] = "video.deleted"
    deleted: bool = True


async def video_objects(jobs: list[Job], service: Service) -> list[VideoObject]:
    jobs = [replace(job) for job in jobs]  # a running one may change meanwhile
    positions = await service.clips.positions(jobs)
    return [
        VideoObject(
            **vars(job),
            object="video",
            seconds=f"{job.num_frames / job.fps:.10g}",
            remixed_from_video_id=None,
            queue_position=positions.get(job.id),
            content_url=content_url(job, service) if job.status == "completed" else None,
        )
        for job in jobs
    ]


async def video_object(job: Job, service: Service) -> VideoObject:
    return (await video_objects([job], service))[0]


def content_url(job: Job, service: Service) -> str:
    path = f"{router.prefix}/{job.id}/content"
    return service.config.root_path + (path if service.config.api_key is None else service.tickets.signed(path))


async def find(request: Request, video_id: str) -> Job:
    if (job := await service_of(request).clips.find(video_id)) is None:
        raise Refusal(404, "not_found", "there is no such video; it may have expired", "video_id")
    return job


async def submit(request: Request, listed: bool) -> Job:
    service = service_of(request)
    await service.queue.check_room()  # before the upload is read
    with incoming_of(request).arrival():
        params, files = await read_body(request, VideoParams, CLIP_FILES)
        caller = caller_of(request).acting_for(params.user)
        checked = await service.intake.request(caller, params, files, "input_reference", endless=False)
        return await service.clips.submit(caller, checked, params.fps, listed)


@router.post("", openapi_extra=CLIP_BODY, responses=fails(404, 507))
@allow(API_KEY, PLAY)
async def create_video(request: Request) -> VideoObject:
    """Queue a clip."""
    return await video_object(await submit(request, listed=True), service_of(request))


class ClipOnce(StreamingResponse):
    """Removes its clip afterwards, even if the client leaves halfway."""

    job: Job
    clips: Clips

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            await self.clips.discard(self.job)


@router.post(
    "/sync",
    openapi_extra=CLIP_BODY,
    response_class=Response,
    responses=sends("video/mp4", headers=SYNC_HEADERS) | fails(404, 409, 507),
)
@allow(API_KEY, PLAY)
async def create_and_wait(request: Request) -> Response:
    """Make a clip and return it. Nothing is kept, and a disconnect cancels it."""
    job, service = await submit(request, listed=False), service_of(request)
    ending, disconnect = asyncio.create_task(service.clips.wait(job)), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([ending, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not ending.done():
            raise ClientDisconnect
        job = ending.result()
        if job.error is not None:
            raise Refusal(FAILURE_STATUS.get(job.error["code"], 500), job.error["code"], job.error["message"])
        content = await service.records.store.open(clip_key(job.id))
    except BaseException:
        await service.clips.discard(job)
        raise
    finally:
        ending.cancel()
        disconnect.cancel()
    headers = {
        "Content-Length": job.bytes,
        "X-Session-Id": job.id,
        "X-Model": quote(job.model, safe="/:"),
        "X-Seed": job.seed,
        "X-Size": job.size,
        "X-Inference-Time-S": job.inference_time_s,
        "X-Stage-Durations": json.dumps(job.stage_durations),
        "X-Peak-Memory-MB": job.peak_memory_mb,
        "X-Prompt-Frames": json.dumps([prompt["frame"] for prompt in job.prompts]),
        "X-Intrinsics": json.dumps(job.intrinsics),
        "X-Provenance": json.dumps(job.provenance),
        "X-Camera": json.dumps(job.camera),
        "X-Warnings": json.dumps(job.warnings),
    }
    response = ClipOnce(content, 200, {name: str(value) for name, value in headers.items()}, "video/mp4")
    response.job, response.clips = job, service.clips
    return response


@router.get("")
@allow(API_KEY, PLAY)
async def list_videos(
    request: Request,
    after: str | None = None,
    limit: Annotated[int, Query(ge=0, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> VideoPage:
    """A page of the clips that are kept."""
    service = service_of(request)
    jobs = await service.clips.page(caller_of(request).only_user, after, limit + 1, newest_first=order == "desc")
    page = jobs[:limit]
    return VideoPage(
        object="list",
        data=await video_objects(page, service),
        first_id=page[0].id if page else None,
        last_id=page[-1].id if page else None,
        has_more=len(jobs) > limit,
    )


@router.get("/{video_id}")
@allow(API_KEY, PLAY)
async def retrieve_video(request: Request, video_id: str, response: Response) -> VideoObject:
    """A clip's state, with status 200 even if it failed."""
    response.headers["openai-poll-after-ms"] = "250"
    return await video_object(await find(request, video_id), service_of(request))


@router.get("/{video_id}/content", response_class=Response, responses=CONTENT)
@router.head("/{video_id}/content", response_class=Response, responses=CONTENT)
@allow(API_KEY, PLAY)
async def download_content(
    request: Request, video_id: str, variant: Literal["video", "thumbnail"] = "video"
) -> Response:
    """The MP4, or its first frame as WebP."""
    job, service = await find(request, video_id), service_of(request)
    store, key = service.records.store, clip_key(job.id)
    if job.status != "completed":
        raise Refusal(404, "not_ready", f"the video is {job.status}, so it has no content")
    try:
        if variant == "video":
            return await stored_response(request, store, key, "video/mp4", f"{job.id}.mp4")
        with scratch_file(service.config.home) as file, disk_failures():
            await store.download(key, file)
            return Response(await asyncio.to_thread(thumbnail, file), media_type="image/webp")
    except FileNotFoundError:
        raise Refusal(404, "not_found", "the video's file has been removed from the server") from None


def thumbnail(file: IO[bytes]) -> bytes:
    with av.open(file, "r") as video:
        next(video.decode(video=0)).to_image().save(picture := io.BytesIO(), "WEBP", quality=90)
    return picture.getvalue()


@router.delete("/{video_id}")
@allow(API_KEY, PLAY)
async def delete_video(request: Request, video_id: str) -> Deletion:
    """Stop a clip, and remove it."""
    await service_of(request).clips.delete(await find(request, video_id))
    return Deletion(video_id)


@router.post("/{video_id}/remix", include_in_schema=False)
@router.post("/edits", include_in_schema=False)
@router.post("/characters", include_in_schema=False)
@router.get("/characters/{character_id}", include_in_schema=False)
@allow(API_KEY, PLAY)
async def refuse_in_words() -> None:
    instead = "make a new clip with the same image and seed, or go on from this one with POST /v1/videos/extensions"
    raise Refusal(404, "not_found", f"this model cannot remix or edit a video, and has no characters; {instead}")
