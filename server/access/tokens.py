"""Tokens in the database: making, finding and revoking them. Only their hashes are stored."""

import hmac
import secrets
from collections.abc import Collection, Sequence
from dataclasses import fields
from typing import Any

import sqlalchemy as sa

from worldreel.engine.errors import InputError
from worldreel.server.access.callers import Token
from worldreel.server.errors import Refusal
from worldreel.server.record.database import Database
from worldreel.server.record.schema import now, tokens
from worldreel.server.record.sessions import ID_PATTERN, Row

PREFIX = "wrt_"
DEFAULT_LIFETIME_S = 3600
REMEMBERED_S = 86_400  # for this long, an expired token is still told that it has expired
MAX_CHILDREN = 100

t = tokens.c


class Tokens:
    def __init__(self, api_key: str | None, database: Database) -> None:
        self._api_key, self._database = (api_key or "").encode(), database

    async def issue(self, lifetime_s: int | None, parent: Token | None, **grant: Any) -> tuple[Token, str]:
        """The token and its secret. One that a play token makes, its `parent`, never outlasts that one."""
        secret = PREFIX + secrets.token_urlsafe(32)
        values = {"id": f"token_{secrets.token_hex(12)}", "digest": self._digest(secret), **grant}
        return _as_token(await self._database.run(_add, values, lifetime_s, parent)), secret

    async def by_secret(self, secret: str) -> Token | None:
        """Raises if it has expired or was revoked."""
        return await self._valid(t.digest == self._digest(secret)) if secret.startswith(PREFIX) else None

    async def by_id(self, token_id: str) -> Token | None:
        return await self._valid(t.id == token_id)

    async def revoke(self, token_id: str, parent: Token | None) -> bool:
        """Also revokes the tokens that it made. False if there is none with this id, and this parent if given."""
        return bool(ID_PATTERN.fullmatch(token_id)) and await self._database.run(_revoke, token_id, parent)

    async def _valid(self, which: sa.ColumnElement[bool]) -> Token | None:
        row = await self._database.run(lambda db: db.execute(_select(which)).first())
        if row is not None and (refusal := lapse_of(row)):
            raise refusal
        return None if row is None else _as_token(row)

    def _digest(self, secret: str) -> str:
        """It depends on the API key, so that a new API key ends every token that the old one made."""
        return hmac.new(self._api_key, secret.encode(errors="replace"), "sha256").hexdigest()


def read(db: sa.Connection, token_ids: Collection[str]) -> Sequence[Row]:
    return db.execute(_select(t.id.in_(token_ids))).all()


def lapse_of(row: Row | None) -> Refusal | None:
    """Why a token no longer holds. Its row is gone if it expired long ago."""
    if row is not None and row.revoked:
        return Refusal(401, "token_revoked", "this token has been revoked")
    if row is None or row.left_s <= 0:
        return Refusal(401, "token_expired", "this token has expired")
    return None


def _select(which: sa.ColumnElement[bool]) -> sa.Select:
    return sa.select(tokens, (t.expires_at - now()).label("left_s")).where(which)


def _as_token(row: Row) -> Token:
    return Token(**{field.name: getattr(row, field.name) for field in fields(Token)})


def _add(db: sa.Connection, values: dict[str, Any], lifetime_s: int | None, parent: Token | None) -> Row:
    db.execute(tokens.delete().where(t.expires_at < now() - REMEMBERED_S))
    values = values | {"expires_at": now() + (lifetime_s or DEFAULT_LIFETIME_S)}
    if parent is not None:
        _check_parent(db, parent, lifetime_s)
        values["parent"] = parent.id
        if lifetime_s is None:
            values["expires_at"] = parent.expires_at
    return db.execute(tokens.insert().values(values).returning(tokens)).one()


def _check_parent(db: sa.Connection, parent: Token, lifetime_s: int | None) -> None:
    """The lock makes a revocation either refuse this child or find it."""
    row = db.execute(_select(t.id == parent.id).with_for_update()).one()
    if refusal := lapse_of(row):
        raise refusal
    if lifetime_s is not None and lifetime_s > row.left_s:
        raise InputError(f"may be at most {int(row.left_s)}, since the play token expires then", "expires_in")
    if db.execute(sa.select(sa.func.count()).where(t.parent == parent.id)).scalar_one() >= MAX_CHILDREN:
        raise Refusal(403, "limit_reached", f"a play token may make only {MAX_CHILDREN} watch tokens")


def _revoke(db: sa.Connection, token_id: str, parent: Token | None) -> bool:
    revoke = tokens.update().values(revoked=True)
    in_reach = sa.true() if parent is None else t.parent == parent.id
    if not db.execute(revoke.where(t.id == token_id, in_reach)).rowcount:
        return False
    db.execute(revoke.where(t.parent == token_id))
    return True
