"""Who uses the server: its sessions, their rows in the ledger, and each user's totals."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, Query, Request
from starlette.responses import JSONResponse, Response

from worldreel.engine.errors import InputError
from worldreel.server.access.callers import API_KEY, PLAY, allow, caller_of
from worldreel.server.errors import Refusal
from worldreel.server.record import sessions, usage
from worldreel.server.record.schema import State
from worldreel.server.routes.schema import fails
from worldreel.server.service import Service, service_of
from worldreel.server.web.gate import REPLICA_HEADER

router = APIRouter(prefix="/v1", tags=["sessions"])

STORING_S = 1  # a reader waits this long for the chunks that this replica has not added to the totals yet

Time = Annotated[float | None, Query(ge=0, le=10**11, description="Unix time, in seconds.")]
User = Annotated[str | None, Query(min_length=1, description="Only this user's. A token sees only its own user's.")]


@dataclass(kw_only=True)
class SessionSummary:
    """`run_id`, `model`, `size` and `updated_at` are from this replica's ledger. It is `live` while it has a place."""

    id: str
    run_id: str | None = None
    model: str | None = None
    size: str | None = None
    chunks: int = 0
    created_at: float | None = None
    updated_at: float | None = None
    kind: Literal["clip", "stream", "walk"] | None = None
    user: str | None = None
    token_id: str | None = None
    state: Literal["queued", "running", "detached", "ended"] = "ended"
    live: bool = False
    watchers: int = 0
    ended_at: float | None = None
    frames: int | None = None
    rank_seconds: float | None = None
    flops: float | None = None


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


@dataclass
class UserTotals:
    """`user` is null for the sessions that named none."""

    user: str | None
    sessions: int
    frames: int
    rank_seconds: float
    flops: float


@dataclass
class Usage:
    object: Literal["list"]
    data: list[UserTotals]


@router.get("/usage")
@allow(API_KEY, PLAY)
async def read_usage(request: Request, start_time: Time = None, end_time: Time = None, user: User = None) -> Usage:
    """Each user's totals, over the whole minutes that the range touches. By default, over all time."""
    _refuse_unknown(request, "start_time", "end_time", "user")
    if start_time is not None and end_time is not None and end_time <= start_time:
        raise InputError("must be later than start_time", "end_time")
    records, user = service_of(request).records, caller_of(request).acting_for(user).user
    await records.meter.writer.wait(STORING_S)
    rows = await records.database.run(usage.totals_by_user, user, start_time, end_time)
    return Usage("list", [UserTotals(r.user, r.sessions, int(r.frames), r.rank_seconds, r.flops) for r in rows])


def _refuse_unknown(request: Request, *known: str) -> None:
    """A misspelt filter would give totals that look right. `replica` is for a router."""
    for name in sorted(request.query_params.keys() - {*known, "replica"}):
        raise InputError(f"is not a parameter of this route; they are {', '.join(known)}", name[:100])


@router.get("/sessions")
@allow(API_KEY, PLAY)
async def list_sessions(
    request: Request,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    live: Annotated[bool | None, Query(description="Only those that run or wait, or only the others.")] = None,
    user: User = None,
) -> SessionPage:
    """Streams and clips, newest first. A lone server's list without a filter has those with rows in its ledger."""
    service, user = service_of(request), caller_of(request).acting_for(user).user
    database = service.records.database
    if database.shared or live is not None or user is not None:
        rows = await database.run(sessions.newest, user, live, after, limit + 1)
        ids = [row.id for row in rows]
        in_ledger = await asyncio.to_thread(service.ledger.sessions, len(ids), only=ids)
    else:
        in_ledger = await asyncio.to_thread(service.ledger.sessions, limit + 1, after)
        ids = [found["id"] for found in in_ledger]
        rows = await database.run(sessions.find_all, ids)
    page = _summaries(ids[:limit], rows, in_ledger)
    return SessionPage("list", page, page[-1].id if page else None, has_more=len(ids) > limit)


@router.get("/sessions/{session_id}")
@allow(API_KEY, PLAY)
async def retrieve_session(request: Request, session_id: str) -> SessionSummary:
    """Whose a stream, a clip or an uploaded walk is, whether it is live, and what it has used."""
    return await _summary(service_of(request), session_id)


@router.delete("/sessions/{session_id}", responses=fails(507))
@allow(API_KEY, PLAY)
async def end_session(request: Request, session_id: str) -> SessionSummary:
    """End a stream or an unfinished clip, on whichever replica, and keep its walk. An uploaded walk is removed."""
    service = service_of(request)
    row = await service.records.database.run(sessions.find, session_id)
    if row is not None and row.kind == "walk":
        await service.records.erase(row.id)
    elif row is not None and row.state not in (State.ENDED, State.ERASED):
        if row.kind == "clip":
            await service.clips.end(row, Refusal(409, "session_ended", "another request has ended this clip"))
        else:
            await service.records.end(row.id, service.config.walk_ttl)
    return await _summary(service, session_id)


async def _summary(service: Service, session_id: str) -> SessionSummary:
    await service.records.meter.writer.wait(STORING_S)
    row = await service.records.database.run(sessions.find, session_id)
    in_ledger = await asyncio.to_thread(service.ledger.sessions, 1, only=[session_id])
    if row is None and not in_ledger:
        raise Refusal(404, "not_found", "there is no session with this id", "session_id")
    return _summaries([session_id], [] if row is None else [row], in_ledger)[0]


def _summaries(ids: list[str], rows: Sequence[sessions.Row], in_ledger: list[dict[str, Any]]) -> list[SessionSummary]:
    """Only the ledger knows the sessions of an `Engine` or of an earlier release that used this data folder."""
    summaries = {name: SessionSummary(id=name) for name in ids}
    summaries |= {found["id"]: SessionSummary(**found) for found in in_ledger}
    for row in rows:
        if (known := summaries.get(row.id)) is not None:
            summaries[row.id] = replace(
                known,
                **{name: getattr(row, name) for name in ("kind", "user", "token_id", "ended_at", *usage.TOTALS)},
                chunks=max(known.chunks, row.chunks),
                created_at=known.created_at or row.created_at,
                state="ended" if row.state == State.ERASED else row.state,
                live=row.state in sessions.LIVE,
                watchers=row.watchers if row.state in sessions.LIVE else 0,
            )
    return [summaries[name] for name in ids]


@router.get("/sessions/{session_id}/ledger", response_model=RowPage)
@allow(API_KEY, PLAY)
async def session_ledger(
    request: Request,
    session_id: str,
    after: Annotated[int, Query(ge=-1, le=2**62)] = -1,
    limit: Annotated[int, Query(ge=1, le=1000)] = 1000,
) -> Response:
    """The rows of a stream, or of a clip by its video id, from whichever replicas made its chunks."""
    service, path = service_of(request), f"/v1/sessions/{quote(session_id, safe='')}/ledger?after={after}&limit={limit}"
    pages = [] if REPLICA_HEADER in request.headers else await service.relays.ask_peers(path)

    def answer() -> Response:
        own = service.ledger.session_rows(session_id, after, limit + 1)
        if not pages and not own and not service.ledger.session_rows(session_id, limit=1):
            raise Refusal(404, "not_found", "the ledger has no chunk of this session", "session_id")
        rows = _one_for_each_chunk([*own, *(row for page in pages for row in page["data"])])
        has_more = len(rows) > limit or any(page["has_more"] for page in pages)
        return JSONResponse({"object": "list", "session_id": session_id, "data": rows[:limit], "has_more": has_more})

    return await asyncio.to_thread(answer)


def _one_for_each_chunk(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The replica that made a chunk counts, and not one that only decoded it again."""
    chosen: dict[int, dict[str, Any]] = {}
    for row in sorted(rows, key=lambda row: (row["chunk"], row.get("recalled", False))):
        chosen.setdefault(row["chunk"], row)
    return list(chosen.values())
