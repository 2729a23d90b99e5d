"""A repair covers what was shown and no more, and a wrong "not done" can be taken back."""

import asyncio
import shlex

import pytest
from pydantic import BaseModel

from postbus import Agent, Bus, Context, InvalidInput, Reject, handler
from tests.apps.till import Bill, Move, till_fixture  # noqa: F401
from tests.support import running, until
from tests.support.cli import cli_fixture  # noqa: F401
from tests.support.jobs import Go, job
from tests.support.shop import Shop

SETTLE = ("settle", "postbus.start:t", "charge")
RECEIPT = '{"number": "R-7"}'


async def offered(cli, kind):
    (finding,) = (each for each in (await cli.json("explain", "t"))["findings"] if each["kind"] == kind)
    return finding["commands"]


async def refusal(cli, command, result=RECEIPT):
    return await cli.fails(*(result if word == "JSON" else word for word in shlex.split(command)[1:]))


async def test_the_commands_for_one_attempt_do_not_settle_the_next(till, cli):
    task = await till.failed(Bill(), "charge")
    done, not_done = await offered(cli, "outcome_unknown")
    till.broken["charge"] = "lost again"
    await cli.follow(not_done)
    assert await till.result(task) == "failed"

    for command in (not_done, done):
        assert "since it was shown" in await refusal(cli, command)

    assert (await till.result(task), till.charges) == ("failed", [5, 5])


async def test_nor_do_they_settle_an_attempt_that_a_check_let_run(dsn, cli):
    shop = Shop(dsn)

    async def code(ctx):
        await ctx.step("charge", shop.do, "charge", once=True)

    async def checking(ctx):
        await ctx.step("charge", shop.do, "charge", once=True, check=lambda _: None)

    shop.broken.add("charge")
    await shop.start(code)
    _, not_done = await offered(cli, "outcome_unknown")
    await cli.ok("replay", "t")
    assert await shop.work(checking) == "failed"

    assert len(shop.calls) > 1
    assert "since it was shown" in await refusal(cli, not_done)


async def test_a_stale_correction_leaves_the_newer_one(till, cli):
    task = await till.failed(Bill(), "charge")
    await cli.ok(*SETTLE, "--result", '{"number": "7"}')
    assert await till.result(task) == "failed"
    correct = (await offered(cli, "dead_letter"))[0]

    await cli.follow(correct, JSON=RECEIPT)

    assert "since it was shown" in await refusal(cli, correct, '{"number": "R-8"}')
    assert await till.result(task) == "paid with R-7"


async def test_not_done_is_corrected_until_the_step_begins_again(till, cli, sql):
    task = await till.failed(Bill(), "charge")
    await cli.ok("pause", "t")
    await cli.ok(*SETTLE, "--not-done")
    assert await till.result(task) == "paused"
    assert "was settled as not done" in await cli.fails(*SETTLE, "--not-done")
    assert "returns Receipt" in await cli.fails(*SETTLE, "--result", "null")

    await cli.follow((await offered(cli, "not_done"))[0], JSON=RECEIPT)
    await cli.ok("resume", "t")

    assert (await till.result(task), till.charges) == ("paid with R-7", [5])
    assert await sql.column("SELECT status FROM postbus.steps") == ["done", "done"]


async def test_a_step_that_began_again_is_no_longer_not_done(till, cli, sql):
    task = await till.failed(Bill(), "charge")
    await cli.ok(*SETTLE, "--not-done")
    till.broken["filing"] = "full"
    assert await till.result(task) == "failed"

    assert "no step 'charge'" in await cli.fails(*SETTLE, "--result", RECEIPT)
    assert await sql.column("SELECT status FROM postbus.steps") == ["done", "done"]
    await cli.ok("replay", "t", "--repeat", "charge")
    assert await sql.count("steps") == 0


async def test_a_payment_that_outlives_a_cancellation_is_warned_of_and_put_on_record(dsn, cli, sql, monkeypatch):
    monkeypatch.setattr("postbus._engine.cancelling.LEEWAY", 0)
    began = asyncio.Event()

    async def pay() -> str:
        began.set()
        return await asyncio.Future()  # the bank has the request, and takes its time

    async def code(ctx):
        await ctx.step("charge", pay, once=True)

    async with Bus(dsn, agents=[job(code)]) as bus, running(bus):
        task = await bus.start(Go(), task_id="t")
        await began.wait()
        await task.cancel()
        await until(lambda: sql.count("withdrawn"))
        assert "may still be under way" in await cli.ok("explain", "t")
        assert "may still be under way" in await cli.follow((await offered(cli, "outcome_unknown"))[1])

    assert "not done" in await cli.ok("show", "t")
    assert await offered(cli, "cancelled") == ["postbus show t"]
    await cli.follow((await offered(cli, "not_done"))[0], JSON='"receipt"')
    assert await sql.rows("SELECT status, result FROM postbus.steps") == [("done", "receipt")]


async def test_pruning_removes_a_step_that_was_not_done(till, cli, sql):
    task = await till.failed(Bill(), "charge")
    await task.cancel()
    await cli.ok(*SETTLE, "--not-done")
    assert await sql.count("steps") == 1
    await till.bus.run_until_idle()
    await sql.skip(7200)

    await cli.ok("prune", "--older-than", "1h")

    assert await sql.count("steps") == 0


class Home(BaseModel):
    address: str = ""


@pytest.mark.parametrize("options", [{}, {"on_dead_letter": "hold"}, {"per": "task"}], ids=str)
async def test_a_later_import_counts_as_newer(dsn, cli, options):
    broken = [True]

    class Registry(Agent[Home], **options):
        @handler
        async def on_move(self, message: Move, ctx: Context) -> None:
            if broken:
                raise Reject("down")
            self.state.address = message.address

    async with Bus(dsn, agents=[Registry]) as bus:
        task = await bus.start(Move(address="Old Street"), task_id="t", key="t")
        await bus.run_until_idle()
        broken.clear()
        await bus.import_state("Registry", {"t": {"address": "New Street"}})

        with pytest.raises(InvalidInput, match=r"imported.*--out-of-order"):
            await task.replay()
        await bus.run_until_idle()
        assert await bus.export_state("Registry") == {"t": {"address": "New Street"}}

        await cli.follow((await offered(cli, "dead_letter"))[0])
        await bus.run_until_idle()
        assert await bus.export_state("Registry") == {"t": {"address": "Old Street"}}


async def test_an_earlier_import_does_not(till):
    await till.bus.import_state("Registry", {"ann": {"address": "First Street"}})
    for name in ("a", "b"):
        await till.failed(Move(address=name), name, task_id=name, key="ann")

    for name in ("a", "b"):
        await till.bus.task(name).replay()
        assert await till.address() == name
