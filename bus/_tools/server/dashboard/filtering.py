"""Runs a statement whose last parameter is a tenant, or null for all: `($2::text IS NULL OR tenant = $2)`.

No one plan suits both. For all tenants the null goes into the text, so the condition folds away and the plan is kept.
For one, the plan is made for its name, which lets it use the indexes by tenant, and suits a large tenant or a small.
"""

import re
from functools import cache
from typing import Any

import asyncpg

from postbus._db.dsn import Connection
from postbus._operations.reading import lists


async def fetch_for(tenant: str | None, connection: Connection, statement: str, *values: Any) -> list[asyncpg.Record]:
    """Runs in the connection's open transaction. `values` are the parameters before the tenant."""
    if tenant is None:
        return await connection.fetch(_with_null(statement, len(values) + 1), *values)
    await connection.execute(lists.sql.plan_for_each_value)
    return await connection.fetch(statement, *values, tenant)


@cache
def _with_null(statement: str, parameter: int) -> str:
    return re.sub(rf"\${parameter}\b", "NULL", statement)
