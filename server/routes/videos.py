"""Clips over HTTP: the OpenAI Videos API, and a route that waits."""

import asyncio
import json
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, Query, Request
from starlette.responses import FileResponse, Response
from starlette.types import Receive, Scope, Send

from worldreel.engine.errors import InputError
from worldreel.server.clips.jobs import Clips
from worldreel.server.clips.store import Job
from worldreel.server.errors import Refusal, shutting_down
from worldreel.server.intake.forms import read_body
from worldreel.server.intake.params import VideoParams
from worldreel.server.service import service_of

router = APIRouter(prefix="/v1/videos")


def video_object(job: Job, clips: Clips) -> dict[str, Any]:
    return vars(job) | {
        "object": "video",
        "seconds": f"{job.num_frames / job.fps:.10g}",
        "remixed_from_video_id": None,
        "queue_position": clips.position(job),
    }


def find(request: Request, video_id: str) -> tuple[Job, Clips]:
    clips = service_of(request).clips
    if video_id not in clips.jobs:
        raise Refusal(404, "not_found", "there is no such video; it may have expired", "video_id")
    return clips.jobs[video_id], clips


async def submit(request: Request, keep: bool) -> tuple[Job, Clips]:
    service = service_of(request)
    service.admission.check_room()  # before the upload is read
    with service.intake.arrival():
        fields, files = await read_body(request)
        params = VideoParams.checked(fields)
        if unknown := params.unknown():
            raise InputError("is not a field that this server knows", unknown[0])
        checked = await service.intake.request(params, files, "input_reference", endless=False)
    return await service.clips.submit(checked, params.fps, keep), service.clips


@router.post("")
async def create(request: Request) -> dict[str, Any]:
    return video_object(*await submit(request, keep=True))


class FileOnce(FileResponse):
    """Removes its file afterwards, even if the client leaves halfway."""

    job: Job
    clips: Clips

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            await self.clips.delete(self.job)


@router.post("/sync")
async def create_and_wait(request: Request) -> Response:
    job, clips = await submit(request, keep=False)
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
) -> dict[str, Any]:
    clips = service_of(request).clips
    # Ids sort by age, so a page can follow one whose last video has been deleted.
    names = sorted(clips.jobs, reverse=order == "desc")
    if after is not None:
        names = [name for name in names if (name < after if order == "desc" else name > after)]
    page = names[:limit]
    return {
        "object": "list",
        "data": [video_object(clips.jobs[name], clips) for name in page],
        "first_id": page[0] if page else None,
        "last_id": page[-1] if page else None,
        "has_more": len(names) > limit,
    }


@router.get("/{video_id}")
async def retrieve(request: Request, video_id: str, response: Response) -> dict[str, Any]:
    response.headers["openai-poll-after-ms"] = "250"
    return video_object(*find(request, video_id))


@router.get("/{video_id}/content")
async def content(request: Request, video_id: str, variant: Literal["video"] = "video") -> Response:
    job, clips = find(request, video_id)
    if job.status != "completed":
        raise Refusal(404, "not_ready", f"the video is {job.status}, so it has no content")
    if not clips.path(job).exists():
        raise Refusal(404, "not_found", "the video's file has been removed from the server")
    return FileResponse(clips.path(job), media_type="video/mp4", filename=f"{job.id}.mp4")


@router.delete("/{video_id}")
async def delete(request: Request, video_id: str) -> dict[str, Any]:
    job, clips = find(request, video_id)
    await clips.delete(job)
    return {"id": job.id, "object": "video.deleted", "deleted": True}
