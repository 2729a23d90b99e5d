"""What an erase deletes and leaves, and how it is called."""

import asyncio
import io
from itertools import count

import pytest

from postbus import Bus, Conflict, InvalidInput, PostbusError
from postbus._operations import tokens
from postbus.recovery import Erased
from postbus.recovery.erase import batches, erasure
from tests.support import connected, create_database, drop_database
from tests.support.cli import cli_fixture  # noqa: F401
from tests.support.jobs import Go, job
from tests.support.roles import deployment_fixture, prepared_deployment_fixture  # noqa: F401
from tests.support.tenant_data import AGENTS, dump, seed, tables_with

GONE = "zq-acme"
MARKS = {GONE: GONE, "zq-bolt": "zq-bolt", None: "zq-none"}

# Every other table must have rows of the tenant before the erase, and none after it.
HOLDS_NO_TENANTS_DATA = {
    "alembic_version": "the schema's revision",
    "_agents": "declared by code",
    "_versions": "declared by code",
    "_schedules": "declared by code",
    "_history_readers": "names of agents",
    "_prefix_lengths": "lengths of topics",
    "_prices": "the operator's prices",
    "_retentions": "settings of workers",
    "_prune_progress": "times of passes",
    "_workers": "processes",
    "_http_workers": "processes",
    "_leases": "numbers of claims, which expire",
    "_lease_turns": "numbers for each agent",
    "_starts": "counts for each agent",
    "_samples": "totals of the whole bus",
    "_loop_cursor": "one position",
    "_commits": "ids of transactions",
    "_browser_sessions": "hashes, which count only while their token does",
    "_erasures": "a tenant's name, and only while its erase is unfinished",
}
SHARED = {"_subscribers", "_task_log", "_loop_samples"}  # they also have rows that are nobody's


@pytest.fixture(scope="module")
def seeded_template(template):
    async def create():
        name, url = await create_database(template)
        async with Bus(url, agents=AGENTS) as bus, connected(url) as sql:
            await seed(bus, sql, MARKS)
        return name

    name = asyncio.run(create())
    yield name
    asyncio.run(drop_database(name))


@pytest.fixture
async def seeded(seeded_template):
    name, url = await create_database(seeded_template)
    async with Bus(url) as bus, connected(url) as sql:
        yield bus, sql
    await drop_database(name)


async def assert_only_the_tenant_is_gone(sql, before):
    assert await tables_with(sql, GONE) == set()
    after = await dump(sql)
    after["_task_log"] = [row for row in after["_task_log"] if ",erased," not in row]
    for table in before.keys() - {"_commits"}:
        assert after[table] == [row for row in before[table] if GONE not in row], table


@pytest.mark.slow
async def test_every_table_is_erased_or_holds_no_tenants_data(seeded):
    bus, sql = seeded
    before = await dump(sql)
    covered = before.keys() - HOLDS_NO_TENANTS_DATA.keys()
    assert HOLDS_NO_TENANTS_DATA.keys() <= before.keys()
    assert await tables_with(sql, GONE) == covered, "Cover the table in recovery/erase and in seed(), or list it above."
    for table in covered - SHARED:  # or a row could stay unseen
        assert [row for row in before[table] if "zq-" not in row] == [], table

    planned = await bus.erase(tenant=GONE, dry_run=True)
    assert await dump(sql) == before
    erased = await bus.erase(tenant=GONE)

    await assert_only_the_tenant_is_gone(sql, before)
    tables = {"tasks": "_tasks", "messages": "outbox", "states": "_states", "chat_entries": "_chat_entries"}
    tables |= {"memories": "memories", "tokens": "_tokens"}
    counts = {name: sum(GONE in row for row in before[table]) for name, table in tables.items()}
    assert erased == Erased(tenant=GONE, found=True, dry_run=False, **counts)
    assert planned == Erased(tenant=GONE, found=True, dry_run=True, **counts)
    records = await sql.rows("SELECT task_id, details FROM postbus.audit WHERE action = 'erased'")
    assert records == [(None, {"tenant": GONE, **counts})]


class Interrupted(Exception):
    pass


async def interrupted_erase(bus, after, tenant=GONE):
    """Returns None if it came to that many transactions."""
    done = count(1)

    async def on_batch():
        if next(done) == after:
            raise Interrupted

    try:
        return await erasure.erase((await bus._ready()).db, tenant, on_batch=on_batch)
    except Interrupted:
        return None


@pytest.mark.slow
async def test_an_erase_that_is_interrupted_after_each_transaction_runs_nothing_and_ends_the_same(seeded, monkeypatch):
    bus, sql = seeded
    for name, size in {"_BATCH": 25, "_TASKS_A_BATCH": 1, "_FOUND": 70}.items():
        monkeypatch.setattr(erasure, name, size)
    monkeypatch.setattr(batches, "_THINNED", 2)
    before, planned = await dump(sql), await bus.erase(tenant=GONE, dry_run=True)
    claim = """
        SELECT array(SELECT tenant FROM unnest((postbus._claim(
            'w', '{"Manager": ["*"]}', 1, 5000, '{Manager}', NULL, NULL, 1)).claimed))"""
    await sql.skip(2 * 86400)
    tries = 0
    while not (erased := await interrupted_erase(bus, after=2 if tries else 1)):
        tries += 1
        await sql.execute("BEGIN")
        await sql.execute("UPDATE postbus._tasks SET paused_by_hand = false")
        assert set(await sql.value(claim)) == {"", "zq-bolt"}
        await sql.execute("ROLLBACK")

    assert tries > 20
    assert vars(erased) == vars(planned) | {"dry_run": False}
    await assert_only_the_tenant_is_gone(sql, before)


async def test_the_doctor_names_an_unfinished_erase(dsn, cli):
    async with Bus(dsn) as bus:
        await bus.start(Go(), tenant="a")
        await interrupted_erase(bus, after=1, tenant="a")
    assert "postbus erase --tenant a" in (await cli.run("doctor")).out
    await cli.ok("erase", "--tenant", "a", "--yes")
    assert "No erase is unfinished" in (await cli.run("doctor")).out


async def test_a_publish_is_refused_until_the_erase_has_finished_and_then_begins_a_new_tenant(dsn, sql):
    async def work(ctx):
        ctx.complete("done")

    async with Bus(dsn, agents=[job(work)]) as bus:
        await bus.start(Go(), task_id="t", tenant="a")
        await interrupted_erase(bus, after=1, tenant="a")
        for publish in (
            lambda: bus.publish(Go(), tenant="a"),
            lambda: bus.publish(Go(), task_id="t"),
            lambda: bus.publish_many([Go(), Go()], tenant="a"),
            lambda: bus.start(Go(), to="Nobody", tenant="a"),
        ):
            with pytest.raises(Conflict, match="'a' is being erased"):
                await publish()
        async with sql.connection.transaction():
            with pytest.raises(Conflict, match="'a' is being erased"):
                await bus.publish(Go(), tenant="a", session=sql.connection)
            other = await bus.start(Go(), tenant="b", session=sql.connection)
        await bus.run_until_idle()
        assert (await other.status(), await sql.count("handled")) == ("completed", 1)

        assert (await bus.erase(tenant="a")).messages == 1
        again = await bus.start(Go(n=2), task_id="t", tenant="a")
        await bus.run_until_idle()
        assert await again.result(5) == "done"


@pytest.mark.parametrize("tenant", [None, "", " ", 7, "x" * 201])
async def test_what_names_no_tenant_is_refused(dsn, sql, tenant):
    async with Bus(dsn) as bus:
        await bus.publish(Go())
        with pytest.raises(InvalidInput, match="tenant"):
            await bus.erase(tenant=tenant)
    assert await sql.count("messages") == 1


async def test_the_blocking_bus_erases_and_an_unknown_tenant_leaves_no_record(dsn, sql):
    def work():
        bus = Bus(dsn).blocking
        bus.start(Go(), tenant="a")
        erased = [bus.erase(tenant="a", dry_run=True), bus.erase(tenant="a"), bus.erase(tenant="a")]
        bus.close()
        return [(each.found, each.tasks) for each in erased]

    assert await asyncio.to_thread(work) == [(True, 1), (True, 1), (False, 0)]
    assert await sql.count("audit") == 1


class Terminal(io.StringIO):
    def isatty(self):
        return True


async def test_the_command_asks_first(dsn, sql, cli, monkeypatch):
    async with Bus(dsn) as bus:
        for tenant in "aab":
            await bus.start(Go(), tenant=tenant)
    assert await cli.ok("erase", "--tenant", "a", "--dry-run") == "Would erase tenant 'a' (2 tasks, 2 messages).\n"
    assert "Pass --yes" in await cli.fails("erase", "--tenant", "a")
    assert "tenant" in await cli.fails("erase", "--tenant", "", "--yes")
    assert "Nothing of tenant 'c'" in await cli.ok("erase", "--tenant", "c")
    monkeypatch.setattr("sys.stdin", Terminal("n\n"))
    assert (await cli.run("erase", "--tenant", "a")).status == 1
    assert await sql.count("tasks") == 3

    monkeypatch.setattr("sys.stdin", Terminal("y\n"))
    assert "Erased tenant 'a' (2 tasks, 2 messages)." in await cli.ok("erase", "--tenant", "a")
    erased = await cli.json("erase", "--tenant", "b", "--yes")
    assert erased == vars(Erased(tenant="b", found=True, dry_run=False, tasks=1, messages=1))
    assert await sql.count("tasks") == 0


@pytest.mark.slow
async def test_a_workers_role_erases_a_tenant_only_once_its_tokens_are_revoked(deployment):
    async with (
        Bus(deployment.url("bus_owner")) as owner,
        Bus(deployment.url("bus_worker")) as worker,
        Bus(deployment.url("bus_publisher")) as publisher,
    ):
        db = (await owner._ready()).db
        await publisher.start(Go(), tenant="a")
        await tokens.create(db, "ada", "read", "a")
        for dry_run in (True, False):
            with pytest.raises(PostbusError, match="only the schema's owner may revoke: 'ada'"):
                await worker.erase(tenant="a", dry_run=dry_run)
        await publisher.start(Go(), tenant="a")

        await tokens.revoke(db, "ada")
        await interrupted_erase(worker, after=1, tenant="a")
        with pytest.raises(Conflict, match="being erased"):
            await publisher.publish(Go(), tenant="a")
        assert (await worker.erase(tenant="a")).tasks == 2
