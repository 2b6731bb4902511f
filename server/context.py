"""Whose work a task is doing, for the log and for replies."""

from contextvars import Context, ContextVar

request_id: ContextVar[str] = ContextVar("request_id", default="-")
session_id: ContextVar[str | None] = ContextVar("session_id", default=None)


def of_session(session: str, request: str | None) -> Context:
    """For a session that was taken from the record: it keeps the id of the request that began it."""
    context = Context()
    context.run(session_id.set, session)
    context.run(request_id.set, request or session)
    return context
