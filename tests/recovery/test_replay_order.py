"""An older message does not overwrite what newer ones did, unless someone says that it may."""

import asyncio

import pytest
from pydantic import BaseModel

from postbus import Agent, Bus, Context, DeliveryFailed, InvalidInput, Reject, handler
from postbus.agents.coordinator import Coordinator
from tests.apps.till import Customer, Lookup, Move, till_fixture  # noqa: F401
from tests.support import connected, until
from tests.support.cli import cli_fixture  # noqa: F401
from tests.support.jobs import Go, Note


async def test_a_replay_past_a_newer_message_needs_consent(till, cli, sql):
    task = await till.overtaken()

    with pytest.raises(InvalidInput, match=r"Registry \(key 'ann'\).*--out-of-order"):
        await task.replay()
    correct = ("--message", "postbus.start:t", "--payload", '{"address": "Odd Street"}')
    assert "--out-of-order" in await cli.fails("replay", *correct)
    assert (await task.replay(dry_run=True)).needs == ("out_of_order",)
    assert (await till.address(), await sql.count("audit")) == ("New Street", 0)

    await task.replay(out_of_order=True)
    assert await till.address() == "Old Street"
    assert (await sql.value("SELECT details FROM postbus.audit"))["out_of_order"] is True


async def test_a_bulk_replay_leaves_such_letters_and_runs_the_others(till, cli):
    await till.overtaken()
    await till.failed(Move(address="Bay Road"), "Bay Road", task_id="u", key="bob")

    said = await cli.ok("replay", "--failed")

    assert "Replayed 1 delivery" in said and "'postbus.start:t' is not replayed" in said
    assert [await till.address(key) for key in ("ann", "bob")] == ["New Street", "Bay Road"]


@pytest.mark.parametrize("newer", ["queued", "paused", "pruned"])
async def test_a_newer_message_counts_before_it_is_handled_and_after_it_is_pruned(till, cli, sql, newer):
    await till.failed(Move(address="Old Street"), "Old Street", key="ann")
    await till.bus.publish(Move(address="New Street"), key="ann", task_id="t")
    if newer == "paused":
        await cli.ok("pause", "t")
        await till.bus.run_until_idle()
    if newer == "pruned":
        await till.bus.run_until_idle()
        await sql.execute("DELETE FROM postbus.inbox")
    assert "--out-of-order" in await cli.fails("replay", "t")


async def test_a_replay_waits_for_the_mailbox_and_sees_what_came_meanwhile(till, dsn, sql):
    task = await till.failed(Move(address="Old Street"), "Old Street", key="ann")
    blocked = "SELECT count(*) FROM pg_stat_activity WHERE $1 = ANY (pg_blocking_pids(pid))"

    async with connected(dsn) as rival, rival.connection.transaction():
        await rival.execute("SELECT postbus._lock_mailboxes(ARRAY[postbus._mailbox('Registry', '', 'ann')])")
        replaying = asyncio.create_task(task.replay())
        await until(lambda: sql.value(blocked, rival.connection.get_server_pid()))
        await till.bus.publish(Move(address="New Street"), key="ann")

    with pytest.raises(InvalidInput, match="--out-of-order"):
        await replaying


async def test_letters_are_replayed_one_by_one_in_their_order_even_if_corrected(till, cli):
    for name in "abc":
        await till.failed(Move(address=name), name, task_id=name, key="ann")
    await till.bus.publish(Move(address="next year"), key="ann", delay=3e7)
    await till.bus.publish(Move(address="elsewhere"), key="bob")

    await cli.ok("replay", "--message", "postbus.start:a", "--payload", '{"address": "A"}')
    assert await till.address() == "A"
    await cli.ok("replay", "b")
    await cli.ok("replay", "c")
    assert await till.address() == "c"


async def test_a_delayed_message_is_as_new_as_it_is_due(till, cli, sql):
    till.broken["later"] = "no"
    await till.bus.publish(Move(address="later"), task_id="t", key="ann", delay=60)
    await till.bus.publish(Move(address="sooner"), key="ann")
    await till.bus.publish(Move(address="latest"), key="ann", delay=600)
    await till.bus.run_until_idle()
    await sql.skip(120)
    await till.bus.run_until_idle()

    assert (await cli.json("replay", "t", "--dry-run"))["needs"] == []
    await sql.skip(1200)
    assert await till.address() == "latest"
    assert (await cli.json("replay", "t", "--dry-run"))["needs"] == ["out_of_order"]


async def test_a_timed_out_task_does_not_bring_old_messages_back_over_newer_ones(till, cli, sql):
    task = await till.bus.start(Move(address="Old Street"), task_id="t", key="ann", deadline=60)
    await sql.skip(120)
    await cli.ok("sweep")
    await till.bus.publish(Move(address="New Street"), key="ann")
    await till.bus.run_until_idle()

    assert "--out-of-order" in await cli.fails("replay", "t", "--deadline", "1h")
    assert (await task.status(), await till.address()) == ("timed_out", "New Street")
    await cli.ok("replay", "t", "--deadline", "1h", "--out-of-order")
    assert await till.address() == "Old Street"


@pytest.mark.parametrize(("options", "address"), [({}, "New Street"), ({"out_of_order": True}, "Old Street")])
async def test_a_handler_replays_under_its_own_name_and_in_order(till, dsn, sql, options, address):
    answers = []

    class Supervisor(Agent):
        @handler
        async def on_failure(self, message: DeliveryFailed, ctx: Context) -> None:
            answers.append(await ctx.replay(message, **options))

    async with Bus(dsn, agents=[Supervisor]) as supervising:
        till.broken["Old Street"] = "no"
        await till.bus.publish_many([Move(address="Old Street"), Move(address="New Street")], key="ann")
        await till.bus.run_until_idle()
        till.broken.clear()
        await supervising.run_until_idle()

    assert (await till.address(), answers) == (address, [bool(options)])
    assert await sql.rows("SELECT actor, action FROM postbus.audit") == [("Supervisor", "replayed")] * bool(options)


async def test_a_mailbox_may_replay_its_own_failure(dsn, sql):
    failures = ["once"]

    class Registry(Agent[Customer]):
        @handler
        async def on_move(self, message: Move, ctx: Context) -> None:
            if failures:
                raise Reject(failures.pop())
            self.state.address = message.address

        @handler
        async def on_failure(self, message: DeliveryFailed, ctx: Context) -> None:
            await ctx.replay(message)

    async with Bus(dsn, agents=[Registry]) as bus:
        await bus.publish(Move(address="Bay Road"), key="ann")
        await bus.run_until_idle()
        assert await bus.export_state(Registry) == {"ann": {"address": "Bay Road"}}
    assert await sql.rows("SELECT actor, task_id FROM postbus.audit") == [("Registry", None)]


@pytest.mark.parametrize(("key", "status"), [(None, "completed"), ("shared", "failed")])
async def test_a_join_retries_a_part_out_of_order_only_in_its_own_tasks_mailbox(dsn, sql, key, status):
    failures = ["once"]

    class Count(BaseModel):
        count: int = 0

    class Join(Coordinator[Note]):
        @handler
        async def on_go(self, message: Go, ctx: Context) -> None:
            await self.expect(ctx, 2, on_failure="retry")
            for field in "ab":
                ctx.publish(Lookup(field=field), key=key)

    class Worker(Agent[Count]):
        @handler
        async def on_lookup(self, message: Lookup, ctx: Context) -> None:
            if failures:
                raise Reject(failures.pop())
            ctx.publish(Note(text=message.field))

    async with Bus(dsn, agents=[Join, Worker]) as bus:
        task = await bus.start(Go())
        await bus.run_until_idle()
        assert await task.status() == status
    assert ("lost a part" in (await sql.value("SELECT error FROM postbus.tasks") or "")) == bool(key)
