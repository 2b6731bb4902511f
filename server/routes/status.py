"""Health, what is served, the metrics and the ledger."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.responses import FileResponse, JSONResponse, Response

from worldreel.engine.ledger.report import run_report
from worldreel.engine.shapes import parse_size
from worldreel.server.errors import Refusal
from worldreel.server.routes.schema import sends
from worldreel.server.service import Service, service_of
from worldreel.server.web.gate import TICKET_S

router = APIRouter(tags=["status"])


@dataclass
class Health:
    status: Literal["ok"]
    rank_pids: list[int]


@dataclass
class Readiness:
    ready: Literal[True]


@dataclass
class NotReady:
    ready: Literal[False]
    reason: str


@dataclass
class ModelObject:
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    aliases: list[str]
    description: str
    fingerprint: str
    max_size: str
    native_size: str | None
    chunk_frames: int
    play_chunk_frames: int | None
    takes_image: bool
    takes_camera: bool
    repaints: bool
    default_prompt: str | None
    start_images: list[str]


@dataclass
class ModelList:
    object: Literal["list"]
    data: list[ModelObject]


@dataclass
class Ticket:
    ticket: str
    expires_in_s: int


@dataclass
class SessionSummary:
    id: str
    run_id: str | None
    model: str | None
    size: str | None
    chunks: int
    created_at: float | None
    updated_at: float | None


@dataclass
class SessionPage:
    object: Literal["list"]
    data: list[SessionSummary]
    last_id: str | None
    has_more: bool


@dataclass
class RowPage:
    """Each row is one chunk, with the fields of the version that stored it."""

    object: Literal["list"]
    session_id: str
    data: list[dict[str, Any]]
    has_more: bool


@router.get("/health")
@router.head("/health")
async def health(request: Request) -> Health:
    """Whether the front end is alive."""
    ranks = service_of(request).scheduler.ranks
    return Health("ok", ranks.pids if ranks else [])


@router.get("/ready", response_model=Readiness, responses={503: {"model": NotReady}})
@router.head("/ready")
async def ready(request: Request) -> Response:
    """Whether the ranks are warm, and take work."""
    service = service_of(request)
    if service.scheduler.ready:
        return JSONResponse({"ready": True})
    # A fault's own words stay in the log, since this route needs no key.
    reason = "draining" if service.admission.draining else "restarting" if service.scheduler.run else "loading"
    return JSONResponse({"ready": False, "reason": reason}, 503)


def model_object(service: Service) -> ModelObject:
    spec = service.spec
    return ModelObject(
        id=spec.name,
        object="model",
        created=service.started_at,
        owned_by="worldreel",
        aliases=service.config.aliases,
        description=spec.description,
        fingerprint=spec.fingerprint,
        max_size=str(service.config.largest),
        native_size=None if spec.native_size is None else str(spec.native_size),
        chunk_frames=spec.preset.chunk_frames,
        play_chunk_frames=spec.play_chunk_frames,
        takes_image=spec.dit.takes_image,
        takes_camera=spec.dit.camera,
        repaints=spec.repaints,
        default_prompt=spec.default_prompt,
        start_images=[f"/v1/start_images/{image.name}" for image in spec.start_images],
    )


@router.get("/v1/models")
async def list_models(request: Request) -> ModelList:
    """The one model that is served."""
    return ModelList("list", [model_object(service_of(request))])


@router.get("/v1/models/{model_id:path}")
async def retrieve_model(request: Request, model_id: str) -> ModelObject:
    """That model, by its id or an alias."""
    service = service_of(request)
    if not service.config.serves(service.spec, model_id):
        raise Refusal(404, "not_found", f"this server runs only {service.spec.name!r}", "model_id")
    return model_object(service)


@router.get("/v1/model_info")
async def model_info(request: Request) -> dict[str, str]:
    """The model's id as `model_path`, where SGLang's benchmark looks for it."""
    return {"model_path": service_of(request).spec.name}


@router.get("/v1/start_images/{name}", response_class=Response, responses=sends("image/*", ranges=True))
async def start_image(request: Request, name: str) -> Response:
    """One of the model's start images."""
    for image in service_of(request).spec.start_images:
        if image.name == name:
            return FileResponse(image)
    raise Refusal(404, "not_found", "the model has no such start image", "name")


@router.post("/v1/realtime/tickets")
async def create_ticket(request: Request) -> Ticket:
    """A token that opens one WebSocket in place of the key."""
    return Ticket(service_of(request).tickets.issue(), TICKET_S)


@router.get("/metrics", response_class=Response, responses=sends("text/plain"))
async def metrics(request: Request) -> Response:
    """The Prometheus series."""
    return Response(generate_latest(service_of(request).metrics.registry), media_type=CONTENT_TYPE_LATEST)


# These read the disk, so they are plain functions, which run on a worker thread, and make their JSON there too.


@router.get("/v1/ledger", response_model=dict[str, Any])
def ledger_report(request: Request, size: str | None = None) -> Response:
    """The steady-state report since the server started, for the latest size or the one given."""
    service = service_of(request)
    run = service.scheduler.run
    if run is None:
        raise Refusal(503, "loading", "the model is still loading")
    return JSONResponse(run_report(service.ledger, run.describe(), size and str(parse_size(size))))


@router.get("/v1/sessions", response_model=SessionPage)
def list_sessions(
    request: Request, after: str | None = None, limit: Annotated[int, Query(ge=1, le=100)] = 20
) -> Response:
    """The streams and clips that have rows in the ledger, newest first."""
    sessions = service_of(request).ledger.sessions(limit + 1, after)
    page = sessions[:limit]
    last_id = page[-1]["id"] if page else None
    return JSONResponse({"object": "list", "data": page, "last_id": last_id, "has_more": len(sessions) > limit})


@router.get("/v1/sessions/{session_id}/ledger", response_model=RowPage)
def session_ledger(
    request: Request,
    session_id: str,
    after: Annotated[int, Query(ge=-1, le=2**62)] = -1,
    limit: Annotated[int, Query(ge=1, le=1000)] = 1000,
) -> Response:
    """The rows of a stream, or of a clip by its video id."""
    store = service_of(request).ledger
    rows = store.session_rows(session_id, after, limit + 1)
    if not rows and not store.session_rows(session_id, limit=1):
        raise Refusal(404, "not_found", "the ledger has no chunk of this session", "session_id")
    return JSONResponse(
        {"object": "list", "session_id": session_id, "data": rows[:limit], "has_more": len(rows) > limit}
    )
