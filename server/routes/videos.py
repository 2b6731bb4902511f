"""Clips over HTTP: the OpenAI Videos API, and a route that waits."""

import asyncio
import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import quote

import av
from fastapi import APIRouter, Query, Request
from starlette.responses import FileResponse, Response
from starlette.types import Receive, Scope, Send

from worldreel.server.clips.jobs import Clips
from worldreel.server.clips.store import Job
from worldreel.server.errors import Refusal, shutting_down
from worldreel.server.intake.forms import FILE_LIMITS, read_body
from worldreel.server.intake.params import VideoParams
from worldreel.server.routes.schema import fails, sends, takes
from worldreel.server.service import Service, service_of
from worldreel.server.web.incoming import incoming_of

router = APIRouter(prefix="/v1/videos", tags=["videos"])

CLIP_BODY = takes(VideoParams, FILE_LIMITS, example={"prompt": "a lake", "actions": "w*3"})
CONTENT = sends("video/mp4", "image/webp", ranges=True)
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
    "X-Camera": "What a camera file was taken for, as JSON",
    "X-Warnings": "A list of strings, as JSON",
}


@dataclass(kw_only=True)
class VideoObject(Job):
    """OpenAI's video object, with what the clip took. `content_url` needs no key, and expires."""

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


def video_object(job: Job, service: Service) -> VideoObject:
    url = f"{router.prefix}/{job.id}/content"
    if service.config.api_key is not None:
        url = service.tickets.signed(url)
    return VideoObject(
        **vars(job),
        object="video",
        seconds=f"{job.num_frames / job.fps:.10g}",
        remixed_from_video_id=None,
        queue_position=service.clips.position(job),
        content_url=url if job.status == "completed" else None,
    )


def find(request: Request, video_id: str) -> Job:
    jobs = service_of(request).clips.jobs
    if video_id not in jobs:
        raise Refusal(404, "not_found", "there is no such video; it may have expired", "video_id")
    return jobs[video_id]


async def submit(request: Request, keep: bool) -> Job:
    service = service_of(request)
    service.admission.check_room()  # before the upload is read
    with incoming_of(request).arrival():
        params, files = await read_body(request, VideoParams, FILE_LIMITS)
        checked = await service.intake.request(params, files, "input_reference", endless=False)
        return await service.clips.submit(checked, params.fps, keep)


@router.post("", openapi_extra=CLIP_BODY, responses=fails(404, 507))
async def create_video(request: Request) -> VideoObject:
    """Queue a clip."""
    return video_object(await submit(request, keep=True), service_of(request))


class FileOnce(FileResponse):
    """Removes its file afterwards, even if the client leaves halfway."""

    job: Job
    clips: Clips

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            await self.clips.delete(self.job)


@router.post(
    "/sync",
    openapi_extra=CLIP_BODY,
    response_class=Response,
    responses=sends("video/mp4", headers=SYNC_HEADERS) | fails(404),
)
async def create_and_wait(request: Request) -> Response:
    """Make a clip and return it. Nothing is kept, and a disconnect cancels it."""
    job, clips = await submit(request, keep=False), service_of(request).clips
    disconnect: asyncio.Future = asyncio.ensure_future(request.receive())
    waits = [asyncio.create_task(clips.wait(job)), disconnect]
    try:
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()
        if job.status != "completed":
            await clips.delete(job)
    if job.status != "completed":
        raise Refusal(500, job.error["code"], job.error["message"]) if job.error else shutting_down()
    headers = {
        "X-Session-Id": job.id,
        "X-Model": quote(job.model, safe="/:"),
        "X-Seed": job.seed,
        "X-Size": job.size,
        "X-Inference-Time-S": job.inference_time_s,
        "X-Stage-Durations": json.dumps(job.stage_durations),
        "X-Peak-Memory-MB": job.peak_memory_mb,
        "X-Prompt-Frames": json.dumps([prompt["frame"] for prompt in job.prompts]),
        "X-Intrinsics": json.dumps(job.intrinsics),
        "X-Camera": json.dumps(job.camera),
        "X-Warnings": json.dumps(job.warnings),
    }
    response = FileOnce(clips.path(job), 200, {name: str(value) for name, value in headers.items()}, "video/mp4")
    response.job, response.clips = job, clips
    return response


@router.get("")
async def list_videos(
    request: Request,
    after: str | None = None,
    limit: Annotated[int, Query(ge=0, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> VideoPage:
    """A page of the clips that are kept."""
    service = service_of(request)
    jobs = service.clips.jobs
    # Ids sort by age, so a page can follow one whose last video has been deleted.
    names = sorted(jobs, reverse=order == "desc")
    if after is not None:
        names = [name for name in names if (name < after if order == "desc" else name > after)]
    page = names[:limit]
    return VideoPage(
        object="list",
        data=[video_object(jobs[name], service) for name in page],
        first_id=page[0] if page else None,
        last_id=page[-1] if page else None,
        has_more=len(names) > limit,
    )


@router.get("/{video_id}")
async def retrieve_video(request: Request, video_id: str, response: Response) -> VideoObject:
    """A clip's state, with status 200 even if it failed."""
    response.headers["openai-poll-after-ms"] = "250"
    return video_object(find(request, video_id), service_of(request))


@router.get("/{video_id}/content", response_class=Response, responses=CONTENT)
@router.head("/{video_id}/content", response_class=Response, responses=CONTENT)
async def download_content(
    request: Request, video_id: str, variant: Literal["video", "thumbnail"] = "video"
) -> Response:
    """The MP4, or its first frame as WebP."""
    job = find(request, video_id)
    path = service_of(request).clips.path(job)
    if job.status != "completed":
        raise Refusal(404, "not_ready", f"the video is {job.status}, so it has no content")
    try:
        if variant == "thumbnail":
            return Response(await asyncio.to_thread(thumbnail, path), media_type="image/webp")
        return FileResponse(path, media_type="video/mp4", filename=f"{job.id}.mp4", stat_result=path.stat())
    except FileNotFoundError:
        raise Refusal(404, "not_found", "the video's file has been removed from the server") from None


def thumbnail(path: Path) -> bytes:
    with av.open(path) as video:
        next(video.decode(video=0)).to_image().save(picture := io.BytesIO(), "WEBP", quality=90)
    return picture.getvalue()


@router.delete("/{video_id}")
async def delete_video(request: Request, video_id: str) -> Deletion:
    """Stop a clip, and remove it."""
    await service_of(request).clips.delete(find(request, video_id))
    return Deletion(video_id)


@router.post("/{video_id}/remix", include_in_schema=False)
@router.post("/edits", include_in_schema=False)
@router.post("/characters", include_in_schema=False)
@router.get("/characters/{character_id}", include_in_schema=False)
async def refuse_in_words() -> None:
    instead = "make a new clip with the same image and seed, or go on from this one with POST /v1/videos/extensions"
    raise Refusal(404, "not_found", f"this model cannot remix or edit a video, and has no characters; {instead}")
