"""The routes, put together."""

from http import HTTPStatus
from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import FileResponse, Response
from starlette.staticfiles import StaticFiles

from worldreel.engine.errors import InputError
from worldreel.server.config import listed
from worldreel.server.errors import Refusal, as_refusal
from worldreel.server.routes import realtime, reference, sglang, status, videos, walks
from worldreel.server.routes.schema import operation_id, sends
from worldreel.server.service import Service
from worldreel.server.web.gate import Gate

ROUTERS = [routes.router for routes in (videos, walks, realtime, sglang, status, reference)]
PLAYER = Path(__file__).parent / "player"
PLAYER_POLICY = (
    "default-src 'self'; img-src 'self' blob: data:; media-src 'self' blob:; connect-src 'self' blob: data:; "
    "base-uri 'none'; frame-ancestors 'none'"
)


async def refuse(request: Request, error: Exception) -> Response:
    match error:
        case RequestValidationError():
            problem = error.errors()[0]
            error = InputError(problem["msg"], str(problem["loc"][-1]))
        case HTTPException():
            code = "invalid_request" if error.status_code == 400 else HTTPStatus(error.status_code).name.lower()
            response = Refusal(error.status_code, code, error.detail).response()
            response.headers.update(error.headers or {})
            return response
        case ClientDisconnect():
            error = InputError("the client left before its request was whole")
    return as_refusal(error).response()


async def player() -> Response:
    """The page for playing in a browser."""
    return FileResponse(PLAYER / "index.html", headers={"Content-Security-Policy": PLAYER_POLICY})


def make_app(service: Service) -> FastAPI:
    app = FastAPI(title="Worldreel", openapi_url=None, generate_unique_id_function=operation_id)
    app.state.service = service
    for router in ROUTERS:
        app.include_router(router)
    app.get("/", response_class=Response, responses=sends("text/html", ranges=True), tags=["reference"])(player)
    app.mount("/player", StaticFiles(directory=PLAYER))
    for kind in (Refusal, InputError, RequestValidationError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, refuse)
    app.add_middleware(Gate, service.config, service.tickets, service.metrics, service.budget)
    if origins := listed(service.config.allow_origins):  # outermost, since a preflight carries no key
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
        )
    return app
