"""Which sessions a caller may name. To a token, another user's session looks just like one that does not exist."""

from worldreel.server.access.callers import API_KEY, Caller
from worldreel.server.errors import Refusal
from worldreel.server.record import sessions
from worldreel.server.record.recorder import Recorder
from worldreel.server.record.records import Records


async def check_reach(records: Records, caller: Caller, session_id: str, field: str) -> None:
    """Call for every id that a request gives, before anything else looks at it."""
    if caller.role is API_KEY or (caller.token is not None and caller.token.session == session_id):
        return
    session: Recorder | sessions.Row | None = records.recorders.get(session_id)
    if session is None:
        session = await records.database.run(sessions.find, session_id)
    if session is None or not caller.owns(session.user):
        raise Refusal(404, "not_found", f"{field}: this token has no session with that id", field)
