"""The routes, put together."""

from http import HTTPStatus
from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import FileResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

from worldreel.engine.errors import InputError
from worldreel.server.access.callers import ANYONE, allow
from worldreel.server.config import listed
from worldreel.server.errors import Refusal, as_refusal
from worldreel.server.routes import realtime, reference, sessions, sglang, status, tokens, videos, walks, watch
from worldreel.server.routes.schema import operation_id, sends
from worldreel.server.service import Service
from worldreel.server.web.door import Door
from worldreel.server.web.gate import Gate

ROUTERS = [routes.router for routes in (videos, walks, watch, realtime, sglang, tokens, sessions, status, reference)]
PLAYER = Path(__file__).parent / "player"
PLAYER_POLICY = (
    "default-src 'self'; img-src 'self' blob: data:; media-src 'self' blob:; connect-src 'self' blob: data:; "
    "base-uri 'none'"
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


class PlayerFiles(StaticFiles):
    """Any site may import these, so that a page which the API refuses can still say why."""

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(status.ALWAYS_FRESH | {"Access-Control-Allow-Origin": "*"})
        return response


@allow(ANYONE)
async def player() -> Response:
    """The page for playing in a browser."""
    headers = status.ALWAYS_FRESH | {"Content-Security-Policy": f"{PLAYER_POLICY}; frame-ancestors 'none'"}
    return FileResponse(PLAYER / "index.html", headers=headers)


@allow(ANYONE)
async def watch_page() -> Response:
    """The page that Share links to, with only the picture. Any site may put it in a frame."""
    return FileResponse(PLAYER / "watch.html", headers=status.ALWAYS_FRESH | {"Content-Security-Policy": PLAYER_POLICY})


def make_app(service: Service) -> FastAPI:
    app = FastAPI(title="Worldreel", openapi_url=None, generate_unique_id_function=operation_id)
    app.state.service = service
    for router in ROUTERS:
        app.include_router(router)
    for path, page in (("/", player), ("/watch", watch_page)):
        app.get(path, response_class=Response, responses=sends("text/html", ranges=True), tags=["reference"])(page)
    app.mount("/player", allow(ANYONE)(PlayerFiles(directory=PLAYER)))
    for kind in (Refusal, InputError, RequestValidationError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, refuse)
    routes = [route for router in ROUTERS for route in router.routes]
    routes += [route for route in app.routes if isinstance(route, Route | Mount)]
    app.state.routes = routes
    door = Door(routes, service.records, service.tokens, service.tickets)
    app.add_middleware(Gate, service.config, door, service.metrics, service.budget, service.records.lease.id)
    if origins := listed(service.config.allow_origins):  # outermost, since a preflight carries no API key
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
        )
    return app
