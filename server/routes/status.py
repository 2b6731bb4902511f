"""Health, what is served, the metrics and the ledger."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.responses import FileResponse, JSONResponse, Response

from worldreel.engine.ledger.report import steady_report
from worldreel.engine.shapes import parse_size
from worldreel.server.errors import Refusal
from worldreel.server.service import service_of
from worldreel.server.web.gate import TICKET_S

router = APIRouter()


@router.api_route("/health", methods=["GET", "HEAD"])
async def health(request: Request) -> dict[str, Any]:
    ranks = service_of(request).scheduler.ranks
    return {"status": "ok", "rank_pids": ranks.pids if ranks else []}


@router.api_route("/ready", methods=["GET", "HEAD"])
async def ready(request: Request) -> Response:
    service = service_of(request)
    if service.scheduler.ready:
        return JSONResponse({"ready": True})
    # A fault's own words stay in the log, since this route needs no key.
    reason = "draining" if service.admission.draining else "restarting" if service.scheduler.run else "loading"
    return JSONResponse({"ready": False, "reason": reason}, 503)


@router.get("/v1/models")
async def models(request: Request) -> dict[str, Any]:
    service = service_of(request)
    spec = service.spec
    model = {
        "id": spec.name,
        "object": "model",
        "created": service.started_at,
        "owned_by": "worldreel",
        "description": spec.description,
        "max_size": str(service.config.largest),
        "native_size": spec.native_size and str(spec.native_size),
        "chunk_frames": spec.preset.chunk_frames,
        "takes_image": spec.dit.takes_image,
        "takes_camera": spec.dit.camera,
        "default_prompt": spec.default_prompt,
        "start_images": [f"/v1/start_images/{image.name}" for image in spec.start_images],
    }
    return {"object": "list", "data": [model]}


@router.get("/v1/start_images/{name}")
async def start_image(request: Request, name: str) -> Response:
    for image in service_of(request).spec.start_images:
        if image.name == name:
            return FileResponse(image)
    raise Refusal(404, "not_found", "the model has no such start image", "name")


@router.post("/v1/realtime/tickets")
async def ticket(request: Request) -> dict[str, Any]:
    return {"ticket": service_of(request).tickets.issue(), "expires_in_s": TICKET_S}


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    return Response(generate_latest(service_of(request).metrics.registry), media_type=CONTENT_TYPE_LATEST)


# These two read the disk, so they are plain functions, which run on a worker thread.


@router.get("/v1/ledger")
def ledger(request: Request, size: str | None = None) -> Response:
    service = service_of(request)
    run = service.scheduler.run
    if run is None:
        raise Refusal(503, "loading", "the model is still loading")
    rows = service.ledger.run_rows(run.id, steady_only=True, size=size and str(parse_size(size)))
    return JSONResponse(steady_report(run.describe(), rows))


@router.get("/v1/sessions/{session_id}/ledger")
def session_ledger(
    request: Request,
    session_id: str,
    after: Annotated[int, Query(ge=-1, le=2**62)] = -1,
    limit: Annotated[int, Query(ge=1, le=1000)] = 1000,
) -> Response:
    store = service_of(request).ledger
    rows = store.session_rows(session_id, after, limit + 1)
    if not rows and not store.session_rows(session_id, limit=1):
        raise Refusal(404, "not_found", "the ledger has no chunk of this session", "session_id")
    return JSONResponse(
        {"object": "list", "session_id": session_id, "data": rows[:limit], "has_more": len(rows) > limit}
    )
