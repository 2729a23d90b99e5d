"""A loop that branches is paused by default, and large honest jobs are not."""

import asyncio
import random
from types import new_class

import pytest
from pydantic import BaseModel

from postbus import Agent, Budget, Bus, Context, Message, TaskCancelled, handler
from postbus._operations import control
from tests.support import until
from tests.support.jobs import Go, job
from tests.support.trees import Part, child

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

# The sweeper runs beside the worker, so how far a loop gets beyond the guard's first look depends on the load.
SOON = 15_000


class Say(Message):
    n: int = 0


class Page(Message):
    n: int = 0


class Done(Message):
    n: int = 0


class Nothing(BaseModel):
    pass


def agent(name, takes, function, base=Agent, **keywords):
    """An agent whose handler of `takes` calls `function(ctx, message)`."""

    async def on_message(self, message, ctx):
        function(ctx, message)

    on_message.__annotations__ = {"message": takes, "ctx": Context, "return": None}
    return new_class(name, (base,), keywords, lambda body: body.update(on_message=handler(on_message)))


def talkers(count, chance=1.0, **keywords):
    def answer(ctx, message):
        if message.n < 6 or random.random() < chance:  # so that it does not die out by luck
            ctx.publish(Say(n=message.n + 1))

    return [agent(f"Talker{n}", Say, answer, **keywords) for n in range(count)]


def fan_out(kind, count):
    def publish(ctx, message=None):
        for _ in range(count):
            ctx.publish(kind())

    return publish


async def until_paused(bus, sql, first):
    task = await bus.start(first, task_id="root")
    await until(lambda: sql.value("SELECT loop_found FROM postbus._tasks WHERE task_id = 'root'"), timeout=200)
    await bus.run_until_idle()
    return task


async def messages_at_pause(dsn, sql, agents, first):
    async with Bus(dsn, agents=agents) as bus:
        task = await bus.start(first, task_id="root")
        await bus.run_until_idle()
        assert "A loop seems to branch" in (await control.budget(await task._db(), "root"))["paused_because"]
    print("MEASURED", await sql.count("outbox"))
    return await sql.count("outbox")


async def assert_runs_to_its_end(dsn, sql, agents, first, messages):
    async with Bus(dsn, agents=agents) as bus:
        await bus.start(first)
        await bus.run_until_idle()
    assert await sql.count("_tasks WHERE loop_found IS NOT NULL") == 0
    assert await sql.count("outbox WHERE sender IS DISTINCT FROM 'postbus'") == messages


@pytest.mark.parametrize(("count", "chance"), [(2, 1), (3, 1), (5, 1), (10, 1), (20, 1), (2, 0.7), (3, 0.7)])
async def test_agents_that_answer_each_other_are_paused(dsn, sql, count, chance):
    assert await messages_at_pause(dsn, sql, talkers(count, chance), Say()) < SOON


@pytest.mark.parametrize("count", [2, 3, 5, 10])
async def test_agents_with_a_type_each_are_paused(dsn, sql, count):
    types = [type(f"Say{n}", (Message,), {"__module__": __name__}) for n in range(count)]
    agents = []
    for own in types:
        heard = [other for other in types if other is not own or count == 2]  # or two would only take turns
        takes = heard[0]
        for other in heard[1:]:
            takes |= other
        agents.append(agent(f"Talker{len(agents)}", takes, fan_out(own, 1)))
    assert await messages_at_pause(dsn, sql, agents, types[0]()) < SOON


@pytest.mark.parametrize("count", [3, 10])
async def test_agents_with_mailboxes_are_paused(dsn, sql, count):
    assert await messages_at_pause(dsn, sql, talkers(count, base=Agent[Nothing]), Say()) < SOON


async def test_an_agent_that_sends_itself_many_is_paused(dsn, sql):
    assert await messages_at_pause(dsn, sql, [agent("Many", Say, fan_out(Say, 5))], Say()) < SOON


async def test_agents_with_no_bound_on_depth_are_paused_too(dsn, sql):
    assert await messages_at_pause(dsn, sql, talkers(3, max_depth=None), Say()) < SOON


async def test_children_that_start_children_pause_their_root(dsn, sql):
    async def part(ctx, n):
        for each in range(2):
            ctx.start(Part(n=each), to="Child")
        ctx.complete()

    assert await messages_at_pause(dsn, sql, [child(part)], Part()) < SOON
    async with Bus(dsn) as bus:
        held = await sql.value("SELECT task_id FROM postbus.pending LIMIT 1")
        with pytest.raises(Exception, match=r"ancestor 'root' is paused\. A loop .* Part messages from Child"):
            await bus.task(held).resume()


async def test_a_recursion_of_asks_is_paused(dsn, sql):
    async def part(ctx, n):
        await asyncio.gather(*(ctx.ask(Part(n=each), to="Child") for each in range(2)))

    assert await messages_at_pause(dsn, sql, [child(part)], Part()) < SOON


async def test_a_loop_that_begins_after_a_large_fan_out_is_paused(dsn, sql):
    done = []

    def collect(ctx, message):
        done.append(message)
        if len(done) == 5000:
            ctx.publish(Say())

    agents = [agent("Lead", Go, fan_out(Part, 5000)), agent("Hand", Part, fan_out(Done, 1)), agent("End", Done, collect)]
    assert await messages_at_pause(dsn, sql, agents + talkers(3), Go()) < 10_000 + SOON
