"""The doctor finds each fault, its remedies work, and unsubscribe trusts no old or absent worker."""

import json
import re
from urllib.parse import urlsplit

import asyncpg
import pytest

from postbus import Agent, Bus, Context, Message, handler
from tests.apps.archive import AGENTS, Case, Stray
from tests.support import running, until
from tests.support.cli import Cli, cli_fixture  # noqa: F401
from tests.support.deployments import pgbouncer

OLD, NEW = f"{__name__}:old", f"{__name__}:new"


class Fax(Message):
    pass


class Letter(Message):
    pass


class Email(Message):
    pass


class OldDesk(Agent, name="Desk"):
    @handler
    async def on_fax(self, message: Fax, ctx: Context): ...

    @handler(topic="by-horse")
    async def on_letter(self, message: Letter, ctx: Context): ...


class NewDesk(Agent, name="Desk"):
    @handler
    async def on_mail(self, message: Letter | Email, ctx: Context): ...


class Porter(Agent):
    @handler
    async def on_letter(self, message: Letter, ctx: Context): ...


old = Bus(agents=[OldDesk, Porter])
new = Bus(agents=[NewDesk])


async def examined(cli, *arguments):
    """What is not well, by check. The test server's durability is not the test's to choose."""
    result = await cli.run("doctor", "--json", *arguments)
    report = json.loads(result.out)
    assert result.status == (not report["ok"])
    found = {}
    for finding in report["findings"]:
        assert bool(finding["remedy"]) == (finding["level"] != "ok")
        if finding["level"] != "ok" and not finding["text"].startswith(("fsync", "full_page")):
            found.setdefault(finding["check"], []).append(finding)
    return found


async def ran(dsn, *agents):
    await Bus(dsn, agents=agents).run_until_idle()


async def subscribed(sql):
    return await sql.column("SELECT topic FROM postbus.subscriptions WHERE agent = 'Desk' ORDER BY 1")


async def test_a_missing_old_or_unreachable_database_is_a_finding(empty_dsn):
    cli = Cli(empty_dsn)
    found = await examined(cli)
    assert found["schema"][0]["level"] == "error" and found["workers"][0]["level"] == "skipped"
    assert "pooler" not in found and "bloat" not in found
    result = await cli.run("doctor")
    assert result.status == 1 and re.search(r"error +schema +The database has no.*\n +Run: postbus migrate", result.out)

    await cli.follow(found["schema"][0]["remedy"].removeprefix("Run: "))
    assert await examined(cli) == {}
    connection = await asyncpg.connect(empty_dsn)
    for revision, remedy in (("0000", "Run: postbus migrate"), ("9999", "Upgrade Postbus here.")):
        await connection.execute("UPDATE postbus.alembic_version SET version_num = $1", revision)
        found = await examined(cli)
        assert (found["schema"][0]["level"], found["workers"][0]["level"]) == ("error", "skipped")
        assert found["schema"][0]["remedy"] == found["workers"][0]["remedy"] == remedy
    await connection.close()

    gone = Cli(urlsplit(empty_dsn)._replace(path="/postbus_test_absent").geturl())
    assert list(await examined(gone)) == ["connection"]


async def test_unattended_unrouted_and_dead_mail_is_found_until_it_is_dealt_with(dsn, cli):
    async with Bus(dsn, agents=AGENTS) as bus:
        await bus.publish(Case(script="die"))
        await bus.publish(Stray(), topic="odd\x1b[2J")
        found = await examined(cli)
        assert found["workers"][0]["level"] == "error"
        assert "Lawyer has 1 unfinished delivery of Case, and no worker runs it" in found["workers"][0]["text"]
        assert "1 of Stray on odd\\x1b[2J" in (await cli.run("doctor")).out
        await bus.run_until_idle()
    found = await examined(cli)
    assert set(found) == {"unrouted", "dead_letters"}
    assert (await cli.run("doctor", "--strict")).status == 1


async def test_mail_of_a_type_that_only_absent_code_handles_is_unattended(dsn, cli, sql):
    await ran(dsn, NewDesk)
    async with running(Bus(dsn, agents=[OldDesk])) as bus:
        await sql.until_count("workers", 1)
        await bus.publish_many([Email(), Fax()])
        (finding,) = (await examined(cli))["workers"]
    assert "of Email, and its running workers do not handle that" in finding["text"]
    assert "discard" not in finding["remedy"]


async def test_an_agent_that_takes_every_type_attends_to_all_its_mail(dsn, cli, sql):
    await sql.execute("""SELECT postbus._register_agents('[{"name": "Sorter", "types": ["*"], "holds": false}]')""")
    async with Bus(dsn) as bus:
        await bus.send(Fax(), to="Sorter")
    assert "Sorter has 1 unfinished delivery" in (await examined(cli))["workers"][0]["text"]
    await sql.execute("""SELECT postbus._record_http_worker('w', 'host', '{"Sorter": ["*"]}')""")
    assert await examined(cli) == {}


async def test_the_remedies_for_settings_transactions_and_bloat_work(dsn, cli, sql):
    name = urlsplit(dsn).path[1:]
    await sql.execute(f"ALTER DATABASE {name} SET synchronous_commit = off")
    await sql.execute("ALTER TABLE postbus._starts SET (autovacuum_enabled = off)")
    await sql.execute("INSERT INTO postbus._starts SELECT 'a', now(), 1 FROM generate_series(1, 11000)")
    await sql.execute("DELETE FROM postbus._starts; SELECT pg_stat_force_next_flush()")
    idle = await asyncpg.connect(dsn)
    try:
        await idle.execute("BEGIN; SELECT pg_current_xact_id()")
        assert "transactions" not in await examined(cli)
        found = await examined(cli, "--transaction-age", "0s")
        assert {check: len(own) for check, own in found.items()} == {"durability": 1, "transactions": 1, "bloat": 2}
        assert f"Process {idle.get_server_pid()}," in found["transactions"][0]["text"]
        for finding in (finding for own in found.values() for finding in own):
            await sql.execute(re.search(r"[Rr]un: (.+?)(\. |$)", finding["remedy"])[1])
        await until(idle.is_closed)
    finally:
        idle.terminate()
    assert await examined(cli, "--transaction-age", "0s") == {}


async def test_what_newer_code_dropped_is_stale_once_its_last_worker_is_gone(dsn, cli, sql):
    async with running(Bus(dsn, agents=[OldDesk])):
        await sql.until_count("workers", 1)
        await ran(dsn, NewDesk)
        assert await examined(cli) == {}
        refused = await cli.run("unsubscribe", NEW)
        assert refused.status == 1 and refused.out.count("still declares it") == 2
    await ran(dsn, OldDesk)  # an old worker that starts last does not pass for the newest

    (finding,) = (await examined(cli))["subscriptions"]
    assert "no longer declares Fax to Desk, Letter on by-horse to Desk." in finding["text"]
    async with Bus(dsn) as bus:
        await bus.subscribe("by-air", to="Desk")
        await bus.publish(Fax())
        assert "Would remove Fax to Desk." in await cli.ok("unsubscribe", NEW, "--dry-run")
        assert len(await subscribed(sql)) == 5
        said = await cli.follow(finding["remedy"].removeprefix("Run: "), **{"MODULE:BUS": NEW})
        assert "Desk still has 1 delivery that it cannot handle" in said
        assert await subscribed(sql) == ["Email", "Letter", "by-air"]
        await bus.send(Fax(), to="Desk")
    assert await sql.count("unrouted") == 1
    assert "subscriptions" not in await examined(cli, NEW)


async def test_old_code_removes_nothing_that_newer_code_added(dsn, cli, sql):
    await ran(dsn, OldDesk)
    await ran(dsn, NewDesk)
    await ran(dsn, OldDesk)
    refused = await cli.run("unsubscribe", OLD)
    assert refused.status == 1 and "Kept Email to Desk: newer code" in refused.out
    assert "subscriptions" not in await examined(cli, OLD)
    assert (await cli.json("unsubscribe", OLD, NEW))["removed"] == []
    assert len(await subscribed(sql)) == 4

    await cli.ok("unsubscribe", OLD, "--rolled-back")
    assert await subscribed(sql) == ["Fax", "by-horse"]


async def test_an_agent_that_the_code_lacks_is_retired_only_by_name(dsn, cli, sql):
    await ran(dsn, NewDesk, Porter)
    assert await examined(cli) == {}
    assert "No subscription is stale" in await cli.ok("unsubscribe", NEW)
    (finding,) = (await examined(cli, NEW))["subscriptions"]
    async with running(Bus(dsn, agents=[Porter])):
        await sql.until_count("workers", 1)
        assert (await cli.run("unsubscribe", "--agent", "Porter")).status == 1

    await cli.follow(finding["remedy"].partition(": ")[2])
    assert await sql.count("subscriptions WHERE agent = 'Porter'") == 0
    assert "There are: Desk, Porter" in await cli.fails("unsubscribe", "--agent", "Portr")
    assert "still has the agent" in await cli.fails("unsubscribe", NEW, "--agent", "Desk")
    assert "Name today's code" in await cli.fails("unsubscribe", status=2)


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "level"), [("transaction", "error"), ("session", "warning")])
async def test_a_pooler_is_found_and_the_other_checks_still_run(dsn, sql, mode, level):
    with pgbouncer(dsn, mode=mode) as pooled:
        for _ in range(2):  # the second meets whatever the first left on the pool's connections
            found = await examined(Cli(pooled))
            assert {check: own[0]["level"] for check, own in found.items()} == {"pooler": level}
        if mode == "transaction":
            pooled += "?" + re.search(r"Add (\S+) to", found["pooler"][0]["remedy"])[1]
            assert await examined(Cli(pooled)) == {}
        async with running(Bus(pooled, agents=AGENTS)) as bus:
            assert await (await bus.start(Case(script="ask"))).result(timeout=30) == "won"
            await sql.until_count("pending", 0)
        assert "Case" in await Cli(pooled).ok("tail", "--no-follow")
        assert (await Cli(pooled).json("prune", "--older-than", "0s"))["tasks"] == 1
