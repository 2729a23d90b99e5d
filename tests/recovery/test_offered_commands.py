"""Every command that `explain` offers works, each on its own copy of the situation, and none charges again."""

import asyncio
import shlex
from urllib.parse import urlsplit

import pytest

from postbus import Agent, Bus, Context, Reject, TaskTimedOut, handler
from tests.apps.till import Bill, Customer, Lookup, Move, Order, Till
from tests.support import connected, create_database, drop_database, running, until
from tests.support.cli import Cli
from tests.support.jobs import Go, job

BLANKS = {"settle": '{"number": "R-7"}', "replay": '{"quantity": 3}'}


async def time_out(cli, sql):
    await sql.skip(120)
    await cli.ok("sweep")


async def overtaken(till, cli, sql):
    await till.overtaken()


async def overtaken_and_timed_out(till, cli, sql):
    await till.overtaken(deadline=60)
    await time_out(cli, sql)


async def a_withdrawn_message_was_overtaken(till, cli, sql):
    await till.failed(Lookup(field="a"), "a", deadline=60)
    await till.bus.publish(Move(address="Old Street"), task_id="t", key="ann")
    await time_out(cli, sql)
    await till.bus.publish(Move(address="New Street"), key="ann")
    await till.bus.run_until_idle()


async def overtaken_and_ended(till, cli, sql):
    await till.overtaken()
    async with Bus(cli.dsn, agents=[job(lambda ctx: ctx.fail("no use"))]) as bus:
        await bus.publish(Go(), task_id="t")
        await bus.run_until_idle()


async def a_bad_payload_past_the_deadline(till, cli, sql):
    await cli.ok("publish", Order.__name__, '{"quantity": "many"}', "--start", "--task", "t", "--deadline", "60s")
    await till.bus.run_until_idle()
    await time_out(cli, sql)


async def a_settled_result_does_not_fit(till, cli, sql):
    await till.failed(Bill(), "charge")
    await cli.ok("settle", "postbus.start:t", "charge", "--result", '{"number": "7"}')
    await till.bus.run_until_idle()


async def an_unsafe_step_has_other_arguments(till, cli, sql):
    await till.failed(Bill(), "filing")
    await sql.execute("UPDATE postbus._steps SET digest = 'other' WHERE once")
    await cli.ok("replay", "t")
    await till.bus.run_until_idle()


async def cut_short(till, cut, **options):
    async def charge(amount):
        till.charges.append(amount)
        await asyncio.Future()

    till.charge = charge
    async with running(Bus(till.bus._dsn, agents=till.agents, drain_timeout=0.01)):
        task = await till.bus.start(Bill(), task_id="t", **options)
        await until(lambda: till.charges)
        await cut(task)
    await till.bus.run_until_idle()  # the worker may have left before its handler heard of the halt


async def cancelled_in_a_charge(till, cli, sql):
    await cut_short(till, lambda task: task.cancel())


async def timed_out_in_a_charge(till, cli, sql):
    await cut_short(till, lambda task: time_out(cli, sql), deadline=60)


async def cancelled_after_a_charge(till, cli, sql):
    await (await till.failed(Bill(), "filing")).cancel()


async def discarded_with_an_unknown_charge(till, cli, sql):
    await till.failed(Bill(), "charge")
    await cli.ok("discard", "t")


async def behind_a_letter_of_an_overdue_task(till, cli, sql):
    class Desk(Agent[Customer], on_dead_letter="hold"):
        @handler
        async def on_go(self, message: Go, ctx: Context):
            raise Reject("no")

    async with Bus(cli.dsn, agents=[Desk]) as bus:
        await bus.start(Go(), task_id="first", key="desk", deadline=60)
        await bus.start(Go(), task_id="t", key="desk")
        await bus.run_until_idle()
    await sql.skip(120)


async def the_news_of_a_time_out_failed(till, cli, sql):
    class Mourner(Agent):
        @handler
        async def on_time_out(self, message: TaskTimedOut, ctx: Context):
            raise Reject("The payload is not to my taste")

    async with Bus(cli.dsn, agents=[Mourner]) as bus:
        await till.failed(Lookup(field="a"), "a", deadline=60)
        await time_out(cli, sql)
        await bus.run_until_idle()


SITUATIONS = {
    overtaken: ["dead_letter"],
    overtaken_and_timed_out: ["timed_out", "dead_letter"],
    a_withdrawn_message_was_overtaken: ["timed_out", "dead_letter"],
    overtaken_and_ended: ["failed", "dead_letter"],
    a_bad_payload_past_the_deadline: ["timed_out", "dead_letter"],
    a_settled_result_does_not_fit: ["dead_letter"],
    an_unsafe_step_has_other_arguments: ["diverged"],
    cancelled_in_a_charge: ["cancelled", "outcome_unknown"],
    timed_out_in_a_charge: ["timed_out", "outcome_unknown"],
    cancelled_after_a_charge: ["cancelled"],
    discarded_with_an_unknown_charge: ["outcome_unknown", "idle"],
    behind_a_letter_of_an_overdue_task: ["no_worker", "mailbox"],
    the_news_of_a_time_out_failed: ["timed_out", "dead_letter", "dead_letter"],
}
QUICK = (overtaken, cancelled_in_a_charge)


@pytest.mark.parametrize(
    "stage",
    [pytest.param(each, id=each.__name__, marks=() if each in QUICK else pytest.mark.slow) for each in SITUATIONS],
)
async def test_each_offered_command_works(dsn, stage):
    till, cli = Till(dsn), Cli(dsn)
    async with till.bus, connected(dsn) as sql:
        await stage(till, cli, sql)
    findings = (await cli.json("explain", "t"))["findings"]
    assert [each["kind"] for each in findings] == SITUATIONS[stage]

    for command in dict.fromkeys(command for each in findings for command in each["commands"]):
        verb = shlex.split(command)[1]
        if verb == "worker":
            continue
        name, copy = await create_database(urlsplit(dsn).path[1:])
        try:
            said = await Cli(copy).follow(command, JSON=BLANKS.get(verb, '{"field": "a"}'), TYPE="Lookup")
            assert verb == "settle" or not any(word in said for word in ("Nothing to", "not replayed")), command
            async with (after := Till(copy)).bus:
                await after.bus.run_until_idle()
            assert after.charges == [] or "--not-done" in command, command
        finally:
            await drop_database(name)


async def test_a_job_is_started_anew_with_its_corrected_payload(dsn):
    till, cli = Till(dsn), Cli(dsn)
    async with till.bus:
        task = await till.failed(Order(quantity=-3))
        await cli.ok("replay", "--message", "postbus.start:t", "--payload", BLANKS["replay"])
        await task.cancel()

        again = await cli.follow((await task.explain()).findings[0].commands[0])

        assert await till.result(till.bus.task(again.strip())) == 30
