"""Each reason why a task stands still is named, and the suggested command mends it."""

import asyncio
import os
import shlex
import signal
import sys

import pytest
from pydantic import BaseModel

from postbus import Agent, Budget, Bus, Message, NotFound, Rate, Reject, Retry, handler
from tests.apps.repair_shop import Approval, Essay, Invoice, Job, Part, Question, bench
from tests.support import running, until
from tests.support.cli import bus_fixture, cli_fixture, finished  # noqa: F401


class Count(BaseModel):
    count: int = 0


async def finding(task, kind):
    async def look():
        return next((each for each in (await task.explain()).findings if each.kind == kind), None)

    return await until(look, timeout=10)


async def kinds(task):
    return [each.kind for each in (await task.explain()).findings]


async def test_dead_letters_that_failed_alike_are_one_finding_with_their_error(bus, cli):
    bench.set("break-bad")
    task = await bus.start(Job(parts=["bad", "bad", "fine"]))
    await bus.run_until_idle()
    bench.clear("break-bad")

    (found,) = (await task.explain()).findings
    assert found.kind == "dead_letter"
    assert "1 more alike" in found.text
    assert "bad is 100% broken" in found.text
    assert (await cli.ok("explain", task.id)).endswith("".join(f"  {command}\n" for command in found.commands))
    assert (await cli.json("explain", task.id))["findings"][0]["commands"] == list(found.commands)
    assert "Would discard 2" in await cli.follow(found.commands[-1])

    await cli.follow(found.commands[0])
    assert await finished(bus, task) == "assembled"
    assert await kinds(task) == ["completed"]


async def test_an_invalid_payload_from_sql_names_its_field_and_is_corrected(bus, cli, sql):
    task = bus.task(await sql.value("""SELECT postbus.start('Job', '{"parts": 7}')"""))
    await bus.run_until_idle()

    found = await finding(task, "dead_letter")

    assert "field 'parts'" in found.text
    await cli.follow(found.commands[0], JSON='{"parts": ["a"]}')
    assert await finished(bus, task) == "assembled"


@pytest.mark.slow
async def test_a_worker_killed_in_an_unsafe_step_is_explained_at_each_stage(bus, cli, workers):
    bench.set("hang-pay")
    worker = await workers.start("tests.apps.repair_shop:bus")
    task = await bus.start(Invoice())
    await until(lambda: "pay" in bench.calls())
    assert f":{worker.pid}:" in (await finding(task, "running")).text

    worker.send_signal(signal.SIGKILL)
    assert "freed 1 delivery" in await cli.follow((await finding(task, "worker_lost")).commands[0])

    _, command, app = shlex.split((await finding(task, "no_worker")).commands[0])
    assert (command, app) == ("worker", "MODULE:BUS")
    await bus.run_until_idle()

    await cli.follow((await finding(task, "outcome_unknown")).commands[0], JSON="41")
    assert await finished(bus, task) == 41
    assert bench.calls() == ["quote", "pay"]


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["Essay", "{}", "--topic", "essays"], "Did you mean 'Essay'?"),
        (["Essay", "{}", "--topic", "homework"], "It is taken on 'Essay'"),
        (["Esay", "{}"], "Did you mean 'Essay'?"),
    ],
)
async def test_an_unrouted_message_gets_the_name_that_was_meant(bus, cli, arguments, hint):
    task = bus.task((await cli.ok("publish", *arguments, "--start")).strip())

    found = await finding(task, "unrouted")

    assert hint in found.text
    await cli.follow(found.commands[0])
    assert await finished(bus, task) == [1, 1, 1]
    assert await kinds(task) == ["completed"]


async def test_a_task_for_a_misspelt_agent_is_started_anew_and_a_message_is_sent_again(bus, cli):
    task = bus.task((await cli.ok("publish", "Essay", "{}", "--to", "Wrter", "--start")).strip())
    await cli.ok("publish", "Essay", "{}", "--to", "Wrter", "--task", "opened")

    found = await finding(task, "unrouted")

    assert "Did you mean 'Writer'?" in found.text
    assert await finished(bus, bus.task((await cli.follow(found.commands[0])).strip())) == [1, 1, 1]
    await cli.follow((await finding(bus.task("opened"), "unrouted")).commands[0])
    await bus.run_until_idle()
    assert await kinds(bus.task("opened")) == ["completed"]


async def test_a_near_miss_of_a_prefix_is_found(dsn, cli):
    class Reader(Agent):
        @handler(topic="essays.*")
        async def on_essay(self, message: Essay, ctx):
            ctx.complete(ctx.topic)

    async with Bus(dsn, agents=[Reader]) as bus:
        task = await bus.start(Essay(), topic="essay.short")
        await cli.follow((await finding(task, "unrouted")).commands[0])
        assert await finished(bus, task) == "essays.short"


async def test_workers_that_lack_the_type_are_told_from_no_workers(bus, dsn, cli):
    class Old(Agent, name="Writer"):
        @handler
        async def on_part(self, message: Part, ctx): ...

    task = await bus.start(Essay())
    assert "No running worker hosts Writer" in (await finding(task, "no_worker")).text

    async def lacks_the_type():
        return "have no handler for Essay" in (await finding(task, "no_worker")).text

    async with running(Bus(dsn, agents=[Old])):
        await until(lacks_the_type)
        await cli.follow((await finding(task, "no_worker")).commands[1])
    assert "discarded 1 delivery" in (await finding(task, "idle")).text


async def test_an_awaited_signal_is_shown_beside_a_misspelt_one(bus, cli):
    task = await bus.start(Approval())
    await task.signal("verdikt", 1)
    await bus.run_until_idle()

    found = await finding(task, "signal")

    assert "'verdict'" in found.text
    assert "'verdikt'" in found.text
    await cli.follow(found.commands[0], JSON='{"ok": true}')
    assert "signal" not in await kinds(task)
    assert await finished(bus, task) == {"ok": True}


async def test_a_wait_that_timed_out_is_begun_afresh(bus, cli, sql):
    task = await bus.start(Approval(timeout=60))
    await bus.run_until_idle()
    await sql.skip(120)
    await bus.run_until_idle()

    assert "--from-step" in (await task.replay(dry_run=True)).notes[0]
    await cli.follow((await finding(task, "dead_letter")).commands[0])
    await task.signal("verdict", "late")

    assert await finished(bus, task) == "late"
    assert bench.calls() == ["prepare"]


async def test_an_awaited_reply_leads_to_the_agent_that_nobody_hosts(bus):
    task = await bus.start(Question(number=3))
    asker = asyncio.create_task(bus.run(agents=["Asker"]))

    assert "Squarer's reply" in (await finding(task, "reply")).text
    assert "hosts Squarer" in (await finding(task, "no_worker")).text

    bus.stop()
    await asker
    assert await finished(bus, task) == 9


async def test_timers_delays_and_retries_say_when(dsn, cli):
    class Slow(Agent):
        @handler(retry=Retry(delay=3600))
        async def on_part(self, message: Part, ctx):
            if message.name == "flaky":
                raise OSError("no route")
            await ctx.sleep(3600)

    async with running(Bus(dsn, agents=[Slow])) as bus:
        task = await bus.start(Part(name="sleepy"))
        await bus.publish(Part(name="flaky"), task_id=task.id)
        await bus.publish(Part(name="later"), task_id=task.id, delay=3600)

        assert "sleeps until 2" in (await finding(task, "timer")).text
        assert "delayed until 2" in (await finding(task, "delay")).text
        retry = await finding(task, "retry")
        assert "OSError: no route" in retry.text
        assert 'raise OSError("no route")' in await cli.follow(retry.commands[0])


@pytest.mark.parametrize("holder", ["dead", "waiting"])
async def test_a_mailbox_held_by_another_task_names_its_holder(dsn, cli, holder):
    class Desk(Agent[Count], on_dead_letter="hold"):
        @handler
        async def on_part(self, message: Part, ctx):
            if message.name == "dead":
                raise Reject("no")
            if message.name == "waiting":
                await ctx.wait_for("never")
            ctx.complete("served")

    async with Bus(dsn, agents=[Desk]) as bus:
        first = await bus.start(Part(name=holder), key="desk")
        second = await bus.start(Part(name="next"), key="desk")
        await bus.run_until_idle()

        found = await finding(second, "mailbox")

        assert f"of task {first.id!r}" in found.text
        await cli.follow(found.commands[1])
        assert await finished(bus, second) == "served"


@pytest.mark.parametrize(("kind", "limit"), [("concurrency", {"concurrency": 1}), ("rate", {"rate": Rate(1, 3600)})])
async def test_a_limit_is_named(dsn, kind, limit):
    class Model(Agent, **limit):
        @handler
        async def on_part(self, message: Part, ctx):
            await asyncio.Future()

    async with running(Bus(dsn, agents=[Model])) as bus:
        first = await bus.start(Part(name="first"))
        await finding(first, "running")
        second = await bus.start(Part(name="second"))

        assert await kinds(second) == [kind]


async def test_a_pause_and_a_spent_budget_are_both_lifted(bus, cli):
    task = await bus.start(Job(parts=["a", "b"]), budget=Budget(messages=2))
    await bus.run_until_idle()
    await task.pause()

    paused, budget = (await task.explain()).findings

    assert (paused.kind, budget.kind) == ("paused", "budget")
    assert "messages 3 of 2" in budget.text
    assert paused.commands == ()
    await cli.follow(budget.commands[0])
    await cli.follow((await finding(task, "paused")).commands[0])
    assert await finished(bus, task) == "assembled"


async def test_a_passed_deadline_leads_to_a_sweep_and_then_a_replay(bus, cli, sql):
    task = await bus.start(Essay(), deadline=60)
    await sql.skip(120)

    await cli.follow((await finding(task, "overdue")).commands[0])
    await cli.follow((await finding(task, "timed_out")).commands[0])

    assert await finished(bus, task) == [1, 1, 1]


@pytest.mark.parametrize("ending", ["failed", "cancelled"])
async def test_a_task_that_cannot_be_replayed_can_be_started_anew(dsn, cli, ending):
    moods = ["grumpy"] if ending == "failed" else []

    class Judge(Agent):
        @handler(topic="cases")
        async def on_part(self, message: Part, ctx):
            ctx.fail(moods.pop()) if moods else ctx.complete([message.name, ctx.key])

    async with Bus(dsn, agents=[Judge]) as bus:
        task = await bus.start(Part(name="it's $HOME"), topic="cases", key="k")
        await (bus.run_until_idle() if ending == "failed" else task.cancel())

        again = await cli.follow((await finding(task, ending)).commands[0])

        assert await finished(bus, bus.task(again.strip())) == ["it's $HOME", "k"]


async def test_an_idle_coordinator_is_shown_with_its_state(bus, cli):
    bench.set("break-lost")
    task = await bus.start(Job(parts=["fine", "lost"]))
    await bus.run_until_idle()
    await cli.ok("discard", task.id)

    (found,) = (await task.explain()).findings

    assert found.kind == "idle"
    assert '{"missing":["lost"]}' in found.text
    await cli.follow(found.commands[0], TYPE="Made", JSON='{"name": "lost"}')
    assert await finished(bus, task) == "assembled"


async def test_a_suggested_command_survives_a_shell_whatever_the_id(bus, dsn):
    task = await bus.start(Essay(), task_id="-x 'a' $HOME \\ é\n\x1b[31m" + "long" * 60)
    await task.pause()

    (command,) = (await finding(task, "paused")).commands
    script = f'postbus() {{ {shlex.quote(sys.executable)} -m postbus "$@"; }}; {command}'
    shell = await asyncio.create_subprocess_exec("bash", "-c", script, env=os.environ | {"POSTBUS_DSN": dsn})

    assert command.isprintable()
    assert await shell.wait() == 0
    assert await task.status() == "running"


async def test_many_different_failures_are_cut_short(dsn):
    class Numbered(Message):
        number: int

    class Picky(Agent):
        @handler
        async def on_number(self, message: Numbered, ctx):
            raise Reject(f"not {message.number}")

    async with Bus(dsn, agents=[Picky]) as bus:
        await bus.publish_many([Numbered(number=n) for n in range(25)], task_id="t")
        await bus.run_until_idle()

        findings = (await bus.task("t").explain()).findings

        assert len(findings) == 11
        assert "15 more" in findings[-1].text
        with pytest.raises(NotFound):
            await bus.task("other").explain()
