"""Fills a database in bulk with copies of the rows that one real message left."""

import asyncio
from typing import Any

import asyncpg
from report import check
from scratch import value

_COLUMNS = """
SELECT attname, attidentity <> '' FROM pg_attribute
WHERE attrelid = $1::text::regclass AND attnum > 0 AND NOT attisdropped AND attgenerated = '' ORDER BY attnum
"""
_KEY = "'old-' || n"
_VARIED = {
    # These ids are as long as real ones, and sort as older ones do.
    "message_id": "'00000000-0000-7000-a000-' || lpad(to_hex(n), 12, '0')",
    "key": _KEY,
    "mailbox": f"CASE WHEN mailbox IS NOT NULL THEN postbus._mailbox(agent, tenant, {_KEY}) END",
    "delivery_id": "-n",
}


async def _copy(pool: "asyncpg.Pool[Any]", table: str, copies: int) -> None:
    names = [name for name, is_identity in await pool.fetch(_COLUMNS, table) if not is_identity]
    values = [_VARIED.get(name, name) for name in names]
    await pool.execute(
        f"INSERT INTO {table} ({', '.join(names)}) SELECT {', '.join(values)} "
        f"FROM (SELECT * FROM {table} LIMIT 1) original, generate_series(1, {copies}) n"
    )


async def multiply(dsn: str, view: str, count: int) -> None:
    """Turns the one message in the view `pending` or `handled` into `count` of them."""
    async with asyncpg.create_pool(dsn, min_size=2, max_size=2) as pool, asyncio.TaskGroup() as group:
        for table in ("postbus.outbox", {"pending": "postbus._deliveries", "handled": "postbus.inbox"}[view]):
            group.create_task(_copy(pool, table, count - 1))
    await value(dsn, "VACUUM ANALYZE")  # as autovacuum would have, while the rows gathered
    check(f"Rows of {view}", await value(dsn, f"SELECT count(*) FROM postbus.{view}"), count)
