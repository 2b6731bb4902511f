"""Passes a socket or a question on to the replicas that can answer it, so that a load balancer may choose any."""

import asyncio
import logging
import time
from contextlib import suppress
from functools import cached_property
from typing import Any

import httpx
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, WebSocketException

from worldreel.server import context
from worldreel.server.live.connection import MAX_CONTROL_LENGTH, WAITED_HEADER, Connection, Gone
from worldreel.server.record.records import Records
from worldreel.server.web.gate import REPLICA_HEADER

log = logging.getLogger("worldreel.live")

ANSWER_S = 3
LOST, RESTART = 1006, 1012  # close codes


class Elsewhere(Exception):
    """Another replica has the stream, and this socket is open to it."""

    def __init__(self, owner: ClientConnection) -> None:
        self.owner = owner


class Relays:
    def __init__(self, records: Records) -> None:
        self._config, self._lease = records.config, records.lease
        self.unmovable = 0  # relays of streams that are not resumable, which end with this replica

    async def try_owner(self, replica: str, viewer: Connection) -> None:
        """Raises `Elsewhere` if that replica is still in the fleet, and answers."""
        if (owner := await self.connect(replica, viewer.opened_at)) is not None:
            raise Elsewhere(owner)

    async def connect(self, replica: str, opened_at: float | None = None) -> ClientConnection | None:
        """None if that replica has left the fleet, or does not answer."""
        if (url := await self._lease.url_of(replica)) is None:
            return None
        headers = peer_headers(self._config.api_key, replica)
        if opened_at is not None:
            headers[WAITED_HEADER] = str(round(1000 * (time.monotonic() - opened_at)))
        try:
            return await connect(
                f"ws{url.removeprefix('http')}/v1/realtime/video",
                additional_headers=headers,
                open_timeout=ANSWER_S,
                close_timeout=1,
                ping_timeout=self._config.client_timeout,
                max_size=None,
                max_queue=2,  # so that a slow viewer slows its stream, and fills no memory here
                compression=None,
                proxy=None,
            )
        except (OSError, WebSocketException) as error:
            log.warning("the replica at %s does not answer: %s", url, str(error) or type(error).__name__)
            return None

    async def run(self, viewer: Connection, owner: ClientConnection, first: list[str], resumable: bool) -> int:
        """Send the `first` messages, and then pass all on until either side closes. Returns the code to close with."""

        async def to_owner() -> None:
            with suppress(ConnectionClosed):
                for text in first:
                    await owner.send(text)
                while True:
                    message = await viewer.receive()
                    # The owner's refusal of a long message needs only its length.
                    await owner.send(message if len(message) <= MAX_CONTROL_LENGTH else " " * (MAX_CONTROL_LENGTH + 1))
            await viewer.replaced.wait()  # what the owner said last must still reach the viewer

        async def to_viewer() -> None:
            with suppress(ConnectionClosed):
                async for message in owner:
                    await viewer.send(message)

        self.unmovable += not resumable
        try:
            with suppress(Gone):
                await viewer.run(to_owner(), to_viewer())
        finally:
            self.unmovable -= not resumable
            await owner.close()
        return RESTART if owner.close_code in (None, LOST) else owner.close_code

    async def ask_peers(self, path: str) -> list[Any]:
        """The JSON at this path, from each other replica that has it and answers."""

        async def ask(replica: str, url: str) -> Any:
            with suppress(httpx.HTTPError, httpx.InvalidURL):
                response = await self._http.get(url + path, headers=peer_headers(self._config.api_key, replica))
                return response.raise_for_status().json()

        answers = await asyncio.gather(*(ask(peer.id, peer.url) for peer in self._lease.peers.values()))
        return [answer for answer in answers if answer is not None]

    @cached_property
    def _http(self) -> httpx.AsyncClient:
        """It keeps no connections, so it needs no closing."""
        return httpx.AsyncClient(timeout=ANSWER_S, limits=httpx.Limits(max_keepalive_connections=0), trust_env=False)


def peer_headers(api_key: str | None, replica: str) -> dict[str, str]:
    key = {} if api_key is None else {"Authorization": f"Bearer {api_key}"}
    return key | {REPLICA_HEADER: replica, "X-Request-Id": context.request_id.get()}
