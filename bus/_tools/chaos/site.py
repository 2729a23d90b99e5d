"""Where one run takes place: a folder, and a scratch database or a private server. Every call blocks."""

import asyncio
import secrets
import shlex
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

import asyncpg
import tenacity

from postbus._db import schema
from postbus._db.database import LONG_DEADLINE, Database
from postbus._db.dsn import Dsn
from postbus._model.errors import PostbusError
from postbus._tools.embedded import Server, cluster

# What the workload writes with its own SQL. No constraint keeps a duplicate out: the checker must see it.
_TABLES = """
CREATE SCHEMA chaos;
CREATE TABLE chaos.entries (message_id text, number integer, previous text, pid integer);
CREATE TABLE chaos.orders (publish text);
CREATE TABLE chaos.receipts (message_id text);
"""
_FREE_CONNECTIONS = """
SELECT least(
    current_setting('max_connections')::int - current_setting('superuser_reserved_connections')::int
        - coalesce(current_setting('reserved_connections', true)::int, 0)
        - (SELECT count(*) FROM pg_stat_activity WHERE datid IS NOT NULL),
    (SELECT rolconnlimit - (SELECT count(*) FROM pg_stat_activity WHERE usename = rolname)
     FROM pg_roles WHERE rolname = session_user AND rolconnlimit >= 0 AND NOT rolsuper))
"""
_OR_PRIVATE = "or run with no --dsn or POSTBUS_DSN to use a private server."


@dataclass(frozen=True)
class Site:
    """Only names, so that the command and its keeper can each clear up if the other is killed."""

    server: str | None = field(repr=False)  # the user's URL; None for a private server
    token: str

    @classmethod
    def on(cls, server: str | None) -> Self:
        return cls(server, secrets.token_hex(6))

    @property
    def database(self) -> str:
        return f"postbus_chaos_{self.token}" if self.server else cluster.DATABASE

    @property
    def folder(self) -> Path:
        return Path(tempfile.gettempdir(), f"postbus-chaos-{self.token}")

    @property
    def journals(self) -> Path:
        return self.folder / "journals"

    @property
    def log(self) -> Path:
        return self.folder / "processes.log"

    @property
    def hold(self) -> Path:
        """While this file exists, the publishers rest."""
        return self.folder / "hold"

    @property
    def proxy(self) -> Path:
        # Not in the folder, whose path may be too long for a socket.
        return Path("/tmp", f"postbus-proxy-{self.token}", "socket")

    @property
    def private_server(self) -> Server:
        return Server(self.folder / "server")

    def build(self, connections: int) -> str:
        """Returns the URL of the migrated database, for which that many connections are free."""
        self.folder.mkdir(mode=0o700)
        self.journals.mkdir()
        self.proxy.parent.mkdir(mode=0o700)
        if self.server:
            asyncio.run(self._create_database(connections))
            url = changed(Dsn.resolve(self.server).url, database=self.database)
        else:
            url = self.private_server.start()
        asyncio.run(_furnish(Dsn.resolve(url)))
        return url

    def dismantle(self, *, keep: bool) -> None:
        """Ends the private server and, unless `keep`, removes everything. It may be called again."""
        try:
            if not self.server:
                self.private_server.stop(immediate=True)
            elif not keep and self._created.exists():
                asyncio.run(self._drop_database())
        finally:
            shutil.rmtree(self.proxy.parent, ignore_errors=True)
            if not keep:
                shutil.rmtree(self.folder, ignore_errors=True)

    def how_to_look(self) -> str:
        if self.server:
            return f"Connect to the database {self.database}, and drop it when you are done."
        home = f"POSTBUS_HOME={shlex.quote(str(self.private_server.home))}"
        return f"Open the database with `{home} postbus db shell`, and stop it with `{home} postbus db stop`."

    @property
    def _created(self) -> Path:
        return self.folder / "database"

    async def _create_database(self, connections: int) -> None:
        async with Database(Dsn.resolve(self.server), 1) as db:
            place = db.dsn.place
            if (free := await db.value(_FREE_CONNECTIONS)) < connections:
                raise PostbusError(
                    f"This run may need {connections} connections, and this role has {free} left at {place}. "
                    f"Use fewer --workers, raise the limit, {_OR_PRIVATE}"
                )
            self._created.write_text(self.database)  # first, for a lost answer may hide that it was
            try:
                statement = f"CREATE DATABASE {self.database} TEMPLATE template0 ENCODING 'UTF8'"
                await db.fetch_once(statement, deadline=LONG_DEADLINE)
            except asyncpg.InsufficientPrivilegeError:
                self._created.unlink()
                role = await db.value("SELECT quote_ident(current_user)")
                raise PostbusError(
                    f"The role {role} may not create databases at {place}, and chaos works only in a scratch "
                    f"database of its own. Run `ALTER ROLE {role} CREATEDB`, {_OR_PRIVATE}"
                ) from None
            except asyncpg.PostgresError as error:
                self._created.unlink()
                raise PostbusError(
                    f"Postgres at {place} did not create a scratch database: {error}. Remove the cause, {_OR_PRIVATE}"
                ) from None

    async def _drop_database(self) -> None:
        statement = f"DROP DATABASE IF EXISTS {self.database} WITH (FORCE)"
        # FORCE is refused to an ordinary role for as long as an autovacuum worker is in the database.
        retrying = tenacity.AsyncRetrying(wait=tenacity.wait_fixed(1), stop=tenacity.stop_after_delay(20), reraise=True)
        async with Database(Dsn.resolve(self.server), 1) as db:
            try:
                await retrying(db.fetch_once, statement, deadline=LONG_DEADLINE)
            except (PostbusError, asyncpg.PostgresError) as error:
                raise PostbusError(f"The scratch database is left. Run `{statement}`. The cause: {error}") from None


def changed(url: str, *, database: str | None = None, **settings: str) -> str:
    parts = urlsplit(url)
    query = dict(parse_qsl(parts.query)) | settings
    if database:
        query = {name: value for name, value in query.items() if name not in ("dbname", "database")}
    path = f"/{database}" if database else parts.path
    return f"postgresql://{parts.netloc}{path}?{urlencode(query, quote_via=quote)}"


async def _furnish(dsn: Dsn) -> None:
    await schema.migrate(dsn)
    async with Database(dsn, 1) as db, db.connection() as connection:
        await connection.execute(_TABLES)
