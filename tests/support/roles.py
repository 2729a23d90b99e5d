"""A server of the tests' own, set up as docs/deploy.md says by an administrator who is no superuser."""

import asyncio
import re

import pytest

from postbus import Bus
from tests.support import ROOT, connected
from tests.support.server import private_server

PAGE = (ROOT / "docs/deploy.md").read_text()
CREATE_ROLES, GRANT_ACCESS = re.findall(r"```sql\n(.+?)```", PAGE, re.DOTALL)


class Deployment:
    def __init__(self, server):
        self.program = server._server.program
        self._options = server.url.partition("?")[2]

    def url(self, role, database="shop"):
        return f"postgresql://{role}@/{database}?{self._options}"

    def sql(self, role, database="shop"):
        return connected(self.url(role, database))

    async def execute(self, role, *statements, database="shop"):
        async with self.sql(role, database) as sql:
            for statement in statements:
                await sql.execute(statement)

    async def set_up(self):
        await self.execute(
            "postgres",
            "ALTER SYSTEM SET fsync = off",
            "SELECT pg_reload_conf()",
            "CREATE ROLE admin LOGIN CREATEROLE CREATEDB",
            "CREATE DATABASE blank OWNER admin",
            database="postgres",
        )
        await self.execute("admin", CREATE_ROLES, "REVOKE TEMPORARY ON DATABASE blank FROM PUBLIC", database="blank")
        # As on a hardened server, so that no right comes by way of PUBLIC.
        hardening = "ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON ROUTINES FROM PUBLIC"
        await self.execute("bus_owner", hardening, database="blank")
        await Bus(self.url("bus_owner", "blank")).migrate()
        await self.execute("bus_owner", GRANT_ACCESS, database="blank")


@pytest.fixture(name="prepared_deployment", scope="module")
def prepared_deployment_fixture():
    with private_server() as server:
        deployment = Deployment(server)
        asyncio.run(deployment.set_up())
        yield deployment


@pytest.fixture(name="deployment")
async def deployment_fixture(prepared_deployment):
    """The deployment, with a fresh copy of the database, named shop."""
    await prepared_deployment.execute(
        "postgres",
        "DROP DATABASE IF EXISTS shop WITH (FORCE)",
        "CREATE DATABASE shop TEMPLATE blank OWNER admin",
        "REVOKE TEMPORARY ON DATABASE shop FROM PUBLIC",
        database="postgres",
    )
    return prepared_deployment
