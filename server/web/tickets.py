"""What a page uses in place of its bearer secret, since a WebSocket or a video element cannot have a header."""

import asyncio
import hmac
import secrets
import time
from contextlib import suppress

import sqlalchemy as sa

from worldreel.server.access.callers import Token
from worldreel.server.config import ServerConfig
from worldreel.server.record.database import Database
from worldreel.server.record.outage import StorageFailure
from worldreel.server.record.schema import now, used_tickets

TICKET_S = 30
SIGNED_S = 900  # a video element asks again whenever it seeks
DATABASE_S = 1


class Tickets:
    """They are signed with a secret that the replicas share, so any replica honours another's."""

    def __init__(self, config: ServerConfig, database: Database) -> None:
        self._suffix, self._database = config.id_suffix, database
        # Not the API key alone, which anyone with an address could then guess at. A new one ends all tickets.
        self._secret = f"{database.secret} {config.api_key}".encode()
        self._used: dict[str, float] = {}  # when each can be forgotten, oldest first

    def issue(self, token: Token | None = None) -> str:
        """It opens one WebSocket, with the rights of this token or else of the API key."""
        nonce = secrets.token_hex(12) + ("" if token is None else f"_{token.id}")
        return f"{nonce}-{self._sign(f'ticket {nonce}', TICKET_S)}{self._suffix}"

    async def redeem(self, ticket: str) -> bool:
        """While the database is away, a ticket could be used once on each replica. That lets viewers reconnect."""
        nonce, _, signature = ticket.partition(".")[0].partition("-")
        while self._used and self._used[oldest := next(iter(self._used))] < time.time():
            del self._used[oldest]
        if nonce in self._used or not self.opens(f"ticket {nonce}", signature):
            return False
        self._used[nonce] = time.time() + 2 * TICKET_S
        with suppress(StorageFailure, TimeoutError):
            async with asyncio.timeout(DATABASE_S):
                return await self._database.run(_use_once, nonce)
        return True

    def token_id(self, ticket: str) -> str:
        """Of the token that a ticket stands for. Empty if it stands for the API key."""
        return ticket.partition("-")[0].partition("_")[2]

    def signed(self, path: str) -> str:
        """An address at which `path` can be read for a while."""
        return f"{path}?signature={self._sign(path, SIGNED_S)}"

    def opens(self, subject: str, signature: str) -> bool:
        expires = signature.partition("-")[0]
        expected = self._signature(subject, expires)
        return hmac.compare_digest(signature.encode(), expected.encode()) and int(expires) > time.time()

    def _sign(self, subject: str, lifetime_s: int) -> str:
        return self._signature(subject, str(int(time.time()) + lifetime_s))

    def _signature(self, subject: str, expires: str) -> str:
        return f"{expires}-{hmac.new(self._secret, f'{expires}-{subject}'.encode(), 'sha256').hexdigest()}"


def _use_once(db: sa.Connection, nonce: str) -> bool:
    db.execute(used_tickets.delete().where(used_tickets.c.expires_at < now()))
    try:
        with db.begin_nested():
            db.execute(used_tickets.insert().values(nonce=nonce, expires_at=now() + 2 * TICKET_S))
    except sa.exc.IntegrityError:
        return False
    return True
