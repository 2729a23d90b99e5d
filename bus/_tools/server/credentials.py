"""Tells whom a token or a session's cookie stands for.

A cookie is its token's key and a random part. It counts while the token does and its own hash is stored. Nothing is
cached, so a revocation or a sign-out holds at every server from the moment it commits.
"""

import asyncio
import logging
import re
import secrets

import asyncpg

from postbus._db.database import DEADLINE, Database
from postbus._db.statements import Statements
from postbus._model.errors import DatabaseUnavailable, PostbusError, SchemaError
from postbus._operations import tokens
from postbus._operations.tokens import Holder

log = logging.getLogger("postbus")
sql = Statements(__file__)

SESSION_SECONDS = 12 * 3600
CHALLENGE = {"WWW-Authenticate": 'Bearer realm="postbus"'}

_COOKIE = re.compile(r"([0-9a-f]{64})\.[0-9a-f]{64}")


class Credentials:
    def __init__(self, db: Database) -> None:
        self.db = db
        self._own: dict[bytes, Holder] = {}  # by digest, so that a look-up's time says nothing of the secret

    def accept(self, token: str, holder: Holder) -> None:
        """Adds a token that only this process knows. As a bearer token, it needs no database."""
        self._own[tokens.digest_of(tokens.key_of(token))] = holder

    async def with_token(self, token: str) -> Holder | None:
        key = tokens.key_of(token)
        could_be_known = tokens.is_named(token) or tokens.digest_of(key) in self._own
        return await self._holder(key, None) if could_be_known else None

    async def with_cookie(self, cookie: str) -> Holder | None:
        parts = _COOKIE.fullmatch(cookie)
        return await self._holder(bytes.fromhex(parts[1]), _session_of(cookie)) if parts else None

    async def open_session(self, token: str) -> str:
        """Returns the cookie."""
        cookie = f"{tokens.key_of(token).hex()}.{secrets.token_hex(32)}"
        await self.db.fetch(sql.open_session, _session_of(cookie), SESSION_SECONDS)
        return cookie

    async def end_session(self, cookie: str) -> None:
        if _COOKIE.fullmatch(cookie):
            await self.db.fetch(sql.end_session, _session_of(cookie))

    async def _holder(self, key: bytes, session: bytes | None) -> Holder | None:
        """Its errors name nothing, as they may go to a stranger."""
        try:
            async with asyncio.timeout(DEADLINE):
                if session and not await self.db.fetch(sql.find_session, session):
                    return None
                return self._own.get(tokens.digest_of(key)) or await tokens.holder_of(self.db, key)
        except SchemaError:
            raise SchemaError(
                "The database's schema does not fit this server. If a later version has migrated it, upgrade Postbus "
                "here. Otherwise run `postbus migrate`."
            ) from None
        except (DatabaseUnavailable, TimeoutError):
            raise DatabaseUnavailable("The server is up, but cannot reach its Postgres database.") from None
        except (PostbusError, asyncpg.PostgresError) as error:
            log.warning("Cannot check a token: %s", error)
            raise DatabaseUnavailable("The server's database refused to check the token. Its log says why.") from None


def _session_of(cookie: str) -> bytes:
    return tokens.digest_of(cookie.encode())
