"""A tenant's lists read its own rows, however many the others have."""

from functools import partial

import pytest

from postbus._db.database import Database
from postbus._db.dsn import Dsn
from postbus._operations.reading import message_list, task_list
from postbus._operations.reading.message_list import list_messages
from postbus._operations.reading.task_list import list_tasks
from postbus._operations.reading.wait_list import list_waits

START = "SELECT count(postbus.start('Go', '{}', task_id => $1 || n, tenant => $1)) FROM generate_series(1, $2) n"
ROWS_READ = """
SELECT sum(pg_stat_get_tuples_returned(c.oid)) FROM pg_class c LEFT JOIN pg_index i ON i.indexrelid = c.oid
WHERE coalesce(i.indrelid, c.oid) IN ('postbus.outbox'::regclass, 'postbus._tasks'::regclass)"""


@pytest.mark.slow
async def test_a_small_tenants_lists_do_not_read_a_large_ones_rows(dsn, sql):
    await sql.execute(START, "small", 3)
    await sql.execute(START, "large", 3000)
    await sql.execute("ANALYZE")
    await sql.execute("ALTER TABLE postbus.outbox SET (autovacuum_enabled = off)")
    await sql.execute("SELECT pg_stat_force_next_flush()")
    async with Database(Dsn.resolve(dsn), 1) as db:

        async def rows_read():
            await db.fetch("SELECT pg_stat_force_next_flush()")
            return await db.value(ROWS_READ)

        tasks, waits = partial(list_tasks, db), partial(list_waits, db, task_id=None, limit=50)
        messages = partial(list_messages, db, status=None, search=None, limit=50, cursor=None)
        lists = [
            (tasks, 3),
            (partial(tasks, status="stalled"), 3),
            (partial(tasks, status="failed"), 0),
            (partial(tasks, status="paused"), 0),
            (partial(tasks, type="Go"), 3),
            (partial(tasks, search="go"), 3),
            (partial(messages, {}), 3),
            (partial(messages, {"type": "Go"}, search="small"), 3),
            (partial(messages, {}, status="unrouted"), 3),
            (partial(messages, {}, status="pending"), 0),
            (waits, 0),
        ]
        for read, count in lists * 7:  # Postgres may change to a generic plan at the sixth run
            before = await rows_read()
            page = await read(tenant="small")
            assert (len(page.items), page.next_cursor) == (count, None), read
            assert await rows_read() - before < 100, read
        before = await rows_read()
        await tasks(search="nothing")
        assert await rows_read() - before >= 3000


async def test_a_tenant_with_many_rows_gets_the_same_lists(dsn, sql, monkeypatch):
    monkeypatch.setattr(task_list, "_FEW", 2)
    monkeypatch.setattr(message_list, "_WINDOW", 2)
    for tenant, count in (("a", 7), ("b", 3)):
        await sql.execute(START, tenant, count)
    wanted = [f"a{n}" for n in range(7, 0, -1)]
    async with Database(Dsn.resolve(dsn), 1) as db:
        assert [each["task_id"] for each in (await list_tasks(db, status="stalled", tenant="a")).items] == wanted
        found, cursor = [], None
        while cursor or not found:
            items, cursor = await list_messages(
                db, {}, status="unrouted", search=None, limit=4, cursor=cursor, tenant="a"
            )
            found += [each["task_id"] for each in items]
    assert found == wanted
