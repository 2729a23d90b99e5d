"""Named tokens for the HTTP server.

A token is hashed twice. The first hash, its key, stands for it in a browser's cookie. The second, its digest, is
stored. So a cookie does not give the token away, and the table gives away neither.
"""

import hashlib
import re
import secrets
import unicodedata
from typing import Any, Literal, NamedTuple

from postbus._db.database import Database
from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._model import checks
from postbus._model.errors import InvalidInput, NotFound, PostbusError
from postbus._operations import audit

sql = Statements(__file__)

Access = Literal["read", "write"]

_PREFIX = "pbt_"
# The tokens in these variables go on record under the variable's name.
WRITE_VARIABLE, READ_VARIABLE = "POSTBUS_TOKEN", "POSTBUS_READ_TOKEN"


class Holder(NamedTuple):
    """Whom a token stands for, and what they may do."""

    name: str
    access: Access
    tenant: str | None = None  # the only one that they reach; None reaches all


def is_named(token: str) -> bool:
    """Whether it has the form of a named token."""
    return re.fullmatch(_PREFIX + "[0-9a-f]{64}", token) is not None


def key_of(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()


def digest_of(secret: bytes) -> bytes:
    return hashlib.sha256(secret).digest()


async def create(db: Database, name: str, access: Access, tenant: str | None = None) -> str:
    """Returns the token, which cannot be had again."""
    name, token = _checked(name), _PREFIX + secrets.token_hex(32)
    checks.tenant(tenant)

    async def store(connection: Connection) -> None:
        if not await connection.fetch(sql.create_token, name, digest_of(key_of(token)), access, audit.actor(), tenant):
            raise PostbusError(
                f"There is already a token named {name!r}. Choose another name, or first `postbus token revoke` it."
            )
        await audit.record(connection, "token created", {None: {"name": name, "access": access, "tenant": tenant}})

    await db.transact(store)
    return token


async def revoke(db: Database, name: str) -> None:
    name = _checked(name)

    async def delete(connection: Connection) -> None:
        if (token := await connection.fetchrow(sql.delete_token, name)) is None:
            raise NotFound(f"There is no token named {name!r}. `postbus token list` shows the names.")
        await audit.record(connection, "token revoked", {None: {"name": name, **token}})

    await db.transact(delete)


async def listed(db: Database) -> list[dict[str, Any]]:
    return [dict(row) for row in await db.fetch(sql.list_tokens)]


async def holder_of(db: Database, key: bytes) -> Holder | None:
    return next((Holder(*row) for row in await db.fetch(sql.find_token, digest_of(key))), None)


def _checked(name: str) -> str:
    name = unicodedata.normalize("NFC", checks.text("The token's name", name, checks.MAX_NAME_BYTES))
    if is_named(name):
        raise InvalidInput("That is a token, not a name. `postbus token list` shows the names.")
    if name.upper() in (WRITE_VARIABLE, READ_VARIABLE):
        raise InvalidInput(
            f"The name {name!r} is kept for the token in that variable, which ends when you change the variable and "
            "restart the server. Pass another name."
        )
    is_plain = all(unicodedata.category(each)[0] in "LMN" or each in " ._@+-'" for each in name)
    if not (is_plain and name[0].isalnum() and name == " ".join(name.split())):
        raise InvalidInput(
            f"{name!r} cannot name a token. Begin with a letter or digit, and go on with those, . _ @ + - ' and "
            "single spaces between words, as in ada@example.com."
        )
    return name
