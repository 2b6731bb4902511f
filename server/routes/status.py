"""Health, what is served, the metrics and the ledger's report."""

from dataclasses import dataclass
from typing import Any, Literal

from fastapi import APIRouter, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.responses import FileResponse, JSONResponse, Response

from worldreel.engine.checkpoints.provenance import Provenance
from worldreel.engine.ledger.report import run_report
from worldreel.engine.shapes import parse_size
from worldreel.server.access.callers import ANYONE, API_KEY, PLAY, allow
from worldreel.server.errors import Refusal
from worldreel.server.routes.schema import sends
from worldreel.server.service import Service, service_of

router = APIRouter(tags=["status"])

# For files. A copy that a browser kept from another version, or from another --allow-origins, would not work.
ALWAYS_FRESH = {"Cache-Control": "no-cache", "Vary": "Origin"}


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
    provenance: Provenance
    max_size: str
    native_size: str | None
    chunk_frames: int
    latent_channels: int
    play_chunk_frames: int | None
    takes_image: bool
    takes_camera: bool  # whether it can be steered at all
    input: Literal["camera", "keys", "none"]
    takes_references: bool
    size_multiple: int
    upscale_factors: list[int]  # what a request's `upscale` may be
    repaints: bool
    default_prompt: str | None
    start_images: list[str]
    events: list[str]


@dataclass
class ModelList:
    object: Literal["list"]
    data: list[ModelObject]


@router.get("/health")
@router.head("/health")
@allow(ANYONE)
async def health(request: Request) -> Health:
    """Whether the front end is alive."""
    ranks = service_of(request).manager.ranks
    return Health("ok", ranks.pids if ranks else [])


@router.get("/ready", response_model=Readiness, responses={503: {"model": NotReady}})
@router.head("/ready")
@allow(ANYONE)
async def ready(request: Request) -> Response:
    """Whether the ranks are warm, and take work."""
    service = service_of(request)
    if service.queue.ready:
        return JSONResponse({"ready": True})
    # A fault's own words stay in the log, since this route needs no API key.
    reason = "draining" if service.manager.draining else "restarting" if service.manager.run else "loading"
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
        provenance=Provenance.of(service.config, spec),
        max_size=str(service.config.largest),
        native_size=None if spec.native_size is None else str(spec.native_size),
        chunk_frames=spec.preset.chunk_frames,
        latent_channels=spec.vae.latents.channels,
        play_chunk_frames=spec.play_chunk_frames,
        takes_image=spec.dit.takes_image,
        takes_camera=spec.dit.input != "none",
        input=spec.dit.input,
        takes_references=spec.dit.reference_slots > 0,
        size_multiple=spec.vae.latents.token_side,
        upscale_factors=list(spec.upscale_factors),
        repaints=spec.repaints,
        default_prompt=spec.default_prompt,
        start_images=[f"{service.config.root_path}/v1/start_images/{image.name}" for image in spec.start_images],
        events=list(spec.events),
    )


@router.get("/v1/models")
@allow(API_KEY, PLAY)
async def list_models(request: Request) -> ModelList:
    """The one model that is served."""
    return ModelList("list", [model_object(service_of(request))])


@router.get("/v1/models/{model_id:path}")
@allow(API_KEY, PLAY)
async def retrieve_model(request: Request, model_id: str) -> ModelObject:
    """That model, by its id or an alias."""
    service = service_of(request)
    if not service.config.serves(service.spec, model_id):
        raise Refusal(404, "not_found", f"this server runs only {service.spec.name!r}", "model_id")
    return model_object(service)


@router.get("/v1/model_info")
@allow(API_KEY, PLAY)
async def model_info(request: Request) -> dict[str, str]:
    """The model's id as `model_path`, where SGLang's benchmark looks for it."""
    return {"model_path": service_of(request).spec.name}


@router.get("/v1/start_images/{name}", response_class=Response, responses=sends("image/*", ranges=True))
@allow(API_KEY, PLAY)
async def start_image(request: Request, name: str) -> Response:
    """One of the model's start images."""
    for image in service_of(request).spec.start_images:
        if image.name == name:
            return FileResponse(image, headers=ALWAYS_FRESH)
    raise Refusal(404, "not_found", "the model has no such start image", "name")


@router.get("/metrics", response_class=Response, responses=sends("text/plain"))
@allow(API_KEY)
async def metrics(request: Request) -> Response:
    """The Prometheus series."""
    return Response(generate_latest(service_of(request).metrics.registry), media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/ledger", response_model=dict[str, Any])
@allow(API_KEY)
def ledger_report(request: Request, size: str | None = None) -> Response:
    """The steady-state report since the server started, for the latest size or the one given."""
    service = service_of(request)  # this reads the disk, so it runs on a worker thread and makes its JSON there
    run = service.manager.run
    if run is None:
        raise Refusal(503, "loading", "the model is still loading")
    return JSONResponse(run_report(service.ledger, run.describe(), size and str(parse_size(size))))
