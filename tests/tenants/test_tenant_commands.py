"""`--tenant` on the command line, and a handle that is bound to a tenant."""

import json

import psycopg
import pytest

from postbus import Budget, Bus, InvalidInput, NotFound, Reject
from tests.support.cli import cli_fixture  # noqa: F401
from tests.support.jobs import Go, job


async def work(ctx):
    if ctx.key == "dead":
        raise Reject("No")
    ctx.complete(bool(await ctx.approve("May I?")))


@pytest.fixture
async def bus(dsn):
    async with Bus(dsn, agents=[job(work)]) as bus:
        for tenant in ("a", "b", None):
            for key in ("dead", "asking"):
                await bus.start(Go(), task_id=f"{tenant}-{key}", key=key, tenant=tenant)
        await bus.run_until_idle()
        yield bus


async def test_publish_takes_a_tenant_from_the_option_or_the_line(cli, sql, tmp_path):
    file = tmp_path / "lines.jsonl"
    lines = [{"type": "Go", "payload": {}, "id": id, "tenant": tenant} for id, tenant in (("1", "a"), ("2", None))]
    file.write_text("\n".join(map(json.dumps, lines)))
    assert "line 1: Its tenant is 'a'" in await cli.fails("publish", "--file", file, "--tenant", "b")
    assert "tenant is empty" in await cli.fails("publish", "Go", "{}", "--tenant", "")
    await cli.ok("publish", "--file", file)
    await cli.ok("publish", "Go", "{}", "--start", "--task", "t", "--tenant", "b")
    assert await sql.column("SELECT tenant FROM postbus.messages ORDER BY message_id") == ["a", None, "b"]


@pytest.mark.slow
async def test_lists_show_the_tenant_and_filter_by_it(cli, bus):
    assert [each["task_id"] for each in await cli.json("tasks", "--tenant", "a")] == ["a-asking", "a-dead"]
    assert "TENANT" in await cli.ok("tasks")
    assert "TENANT" not in await cli.ok("tasks", "--search", "None")
    assert "  tenant   a\n" in await cli.ok("show", "a-dead")
    assert "tenant" not in (await cli.ok("show", "None-dead")).partition("\n\n")[0]
    assert [each["tenant"] for each in await cli.json("waits", "--tenant", "b")] == ["b"]
    assert (await cli.ok("waits")).count("  tenant ") == 2
    tail = await cli.ok("tail", "--no-follow", "--type", "Go", "--tenant", "b")
    assert [line.split("  ")[2] for line in tail.splitlines()] == ["tenant=b"] * 2
    assert await cli.ok("tail", "--no-follow", "--task", "a-dead", "--tenant", "b") == ""


@pytest.mark.slow
async def test_commands_that_change_things_keep_to_the_tenant(cli, bus, sql):
    wait = await sql.value("SELECT wait_id FROM postbus.waits WHERE task_id = 'a-asking'")
    for command in (
        ("answer", wait, "true"),
        ("signal", "a-asking", "go"),
        ("replay", "a-dead"),
        ("discard", "--message", "postbus.start:a-dead"),
        ("settle", "postbus.start:a-dead", "pay", "--not-done"),
        ("cancel", "a-asking"),
    ):
        assert "There is no " in await cli.fails(*command, "--tenant", "b")
    await cli.ok("answer", wait, "true", "--tenant", "a")
    assert "task a-dead  tenant a" in await cli.ok("replay", "--failed", "--tenant", "a")
    discarded = await cli.json("discard", "--failed", "--tenant", "b")
    assert [each["tenant"] for each in discarded["deliveries"]] == ["b"]
    assert await sql.column("SELECT tenant FROM postbus.dead_letters") == [None]
    await cli.ok("cancel", "--status", "waiting", "--tenant", "b", "--yes")
    assert await sql.column("SELECT task_id FROM postbus.tasks WHERE status = 'cancelled'") == ["b-asking"]


async def test_a_tenants_handle_treats_other_tasks_as_missing(bus, sql):
    calls = {
        "status": (),
        "result": (),
        "stream": (),
        "events": (),
        "signal": ("go",),
        "cancel": (),
        "pause": (),
        "resume": (),
        "set_budget": (Budget(tokens=1),),
        "replay": (),
        "fork": (),
        "explain": (),
    }
    assert set(calls) == {name for name in vars(type(bus.task("t"))) if not name.startswith("_")}
    for id in ("b-asking", "None-asking", "missing"):
        for name, arguments in calls.items():
            call = getattr(bus.task(id, tenant="a"), name)(*arguments)
            with pytest.raises(NotFound, match=f"There is no task '{id}'"):
                await (anext(call) if name in ("stream", "events") else call)
    waits = dict(await sql.rows("SELECT task_id, wait_id FROM postbus.waits"))
    with pytest.raises(NotFound):
        await bus.answer(waits["b-asking"], True, tenant="a")
    with pytest.raises(InvalidInput, match="tenant is empty"):
        bus.task("b-asking", tenant="")

    await bus.answer(waits["a-asking"], True, tenant="a")
    await bus.run_until_idle()
    own = bus.task("a-asking", tenant="a")
    assert await own.result(5) is True
    assert [event.worker async for event in own.events() if hasattr(event, "worker")] == [None]


async def test_a_tenant_of_none_is_refused_and_only_leaving_it_out_reaches_all(bus, sql):
    wait = await sql.value("SELECT wait_id FROM postbus.waits WHERE task_id = 'b-asking'")
    for each in (bus, bus.blocking):
        with pytest.raises(InvalidInput, match="tenant is None"):
            each.task("b-asking", tenant=None)
    with pytest.raises(InvalidInput, match="tenant is None"):
        await bus.answer(wait, True, tenant=None)
    with pytest.raises(InvalidInput, match="tenant is None"):
        bus.blocking.answer(wait, True, tenant=None)
    assert await bus.task("b-asking").status() == bus.blocking.task("b-asking").status() == "waiting"
    bus.blocking.answer(wait, True)
    bus.blocking.close()
    assert await sql.column("SELECT task_id FROM postbus._signals") == ["b-asking"]


async def test_a_handler_reaches_only_its_tenants_tasks_through_a_bus(bus, dsn, sql):
    wait = await sql.value("SELECT wait_id FROM postbus.waits WHERE task_id = 'b-asking'")

    async def look(ctx):
        for id in ("b-asking", "None-asking"):
            with pytest.raises(NotFound):
                await bus.task(id).cancel()
        with pytest.raises(NotFound):
            await bus.answer(wait, True)
        with pytest.raises(InvalidInput, match="cannot act for 'b'"):
            bus.task("b-asking", tenant="b")
        ctx.complete(await bus.task("a-asking").status())

    async with Bus(dsn, agents=[job(look)]) as worker:
        task = await worker.start(Go(), tenant="a")
        await worker.run_until_idle()
        assert await task.result(5) == "waiting"


async def test_a_blocking_handle_and_a_signal_in_the_callers_transaction_keep_to_the_tenant(bus, dsn, sql):
    with psycopg.connect(dsn) as session:
        bus.blocking.start(Go(), task_id="new", tenant="a", session=session)
        bus.blocking.task("new", tenant="a").signal("go", session=session)
        with pytest.raises(NotFound):
            bus.blocking.task("b-asking", tenant="a").signal("go", session=session)
    with pytest.raises(NotFound):
        bus.blocking.task("b-asking", tenant="a").status()
    bus.blocking.close()
    assert await sql.column("SELECT task_id FROM postbus._signals") == ["new"]


async def test_a_stream_ends_when_its_id_passes_to_another_tenant(bus, sql):
    events = bus.task("a-dead", tenant="a").events(follow=True)
    await anext(events)
    await sql.execute("UPDATE postbus._tasks SET tenant = 'b' WHERE task_id = 'a-dead'")
    with pytest.raises(NotFound):
        [event async for event in events]
