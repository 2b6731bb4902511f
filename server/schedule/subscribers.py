"""Brings a session's events from the manager's thread to the event loop."""

import asyncio
import contextvars

from worldreel.engine.driver.events import Subscriber


def on_event_loop(handler: Subscriber) -> Subscriber:
    """The handler gets the events in order, in its request's context, so that its log lines have the request's id."""
    loop, context = asyncio.get_running_loop(), contextvars.copy_context()
    return lambda event: loop.call_soon_threadsafe(handler, event, context=context)
