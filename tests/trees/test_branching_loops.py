"""A loop that branches is paused by default, and large honest jobs are not."""

import asyncio
import random
import shlex
from collections import Counter
from types import new_class

import pytest
from pydantic import BaseModel

from postbus import Agent, Budget, Bus, Context, Message, PostbusError, TaskCancelled, handler
from tests.support import running, until
from tests.support.cli import cli_fixture  # noqa: F401
from tests.support.jobs import Go, job
from tests.support.serving import api_fixture, ok, start  # noqa: F401
from tests.support.trees import Part, child

pytestmark = pytest.mark.timeout(300)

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


async def messages_at_pause(dsn, sql, agents, first):
    async with Bus(dsn, agents=agents) as bus:
        await bus.start(first, task_id="root")
        await bus.run_until_idle()
    assert await sql.column("SELECT task_id FROM postbus._tasks WHERE loop_found IS NOT NULL") == ["root"]
    assert await sql.count("pending WHERE status = 'paused'") > 0
    return await sql.count("outbox")


async def assert_runs_to_its_end(dsn, sql, agents, first, messages):
    async with Bus(dsn, agents=agents) as bus:
        await bus.start(first)
        await bus.run_until_idle()
    assert await sql.count("_tasks WHERE loop_found IS NOT NULL") == 0
    assert await sql.count("outbox WHERE sender IS DISTINCT FROM 'postbus'") == messages


@pytest.mark.parametrize(("count", "chance"), [(2, 1), (3, 1), (5, 1), (10, 1), (20, 1), (2, 0.7), (3, 0.7)])
@pytest.mark.slow
async def test_agents_that_answer_each_other_are_paused(dsn, sql, count, chance):
    assert await messages_at_pause(dsn, sql, talkers(count, chance), Say()) < SOON


@pytest.mark.parametrize("count", [2, 3, 5, 10])
@pytest.mark.slow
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
@pytest.mark.slow
async def test_agents_with_mailboxes_are_paused(dsn, sql, count):
    assert await messages_at_pause(dsn, sql, talkers(count, base=Agent[Nothing]), Say()) < SOON


@pytest.mark.slow
async def test_an_agent_that_sends_itself_many_is_paused(dsn, sql):
    assert await messages_at_pause(dsn, sql, [agent("Many", Say, fan_out(Say, 5))], Say()) < SOON


@pytest.mark.parametrize("stages", [4, 10])
@pytest.mark.slow
async def test_a_cycle_of_many_stages_that_doubles_is_paused(dsn, sql, stages):
    types = [type(f"Stage{n}", (Message,), {"__module__": __name__}) for n in range(stages)]
    agents = [agent(f"Hand{n}", types[n - 1], fan_out(types[n], 1 if n else 2)) for n in range(stages)]
    assert await messages_at_pause(dsn, sql, agents, types[0]()) < SOON + 1000 * stages


@pytest.mark.slow
async def test_agents_with_no_bound_on_depth_are_paused_too(dsn, sql):
    assert await messages_at_pause(dsn, sql, talkers(3, max_depth=None), Say()) < SOON


@pytest.mark.slow
async def test_children_that_start_children_pause_their_root(dsn, sql):
    async def part(ctx, n):
        for each in range(2):
            ctx.start(Part(n=each), to="Child")
        ctx.complete()

    assert await messages_at_pause(dsn, sql, [child(part)], Part()) < SOON
    async with Bus(dsn) as bus:
        held = await sql.value("SELECT task_id FROM postbus.pending LIMIT 1")
        with pytest.raises(PostbusError, match=r"ancestor 'root' is paused\. A loop .* Part messages from Child"):
            await bus.task(held).resume()


@pytest.mark.slow
async def test_a_recursion_of_asks_is_paused(dsn, sql):
    async def part(ctx, n):
        await asyncio.gather(*(ctx.ask(Part(n=each), to="Child") for each in range(2)))

    assert await messages_at_pause(dsn, sql, [child(part)], Part()) < SOON


@pytest.mark.slow
async def test_a_loop_that_begins_after_a_large_fan_out_is_paused(dsn, sql):
    done = []

    def collect(ctx, message):
        done.append(message)
        if len(done) == 5000:
            ctx.publish(Say())

    agents = [
        agent("Lead", Go, fan_out(Part, 5000)),
        agent("Hand", Part, fan_out(Done, 1)),
        agent("End", Done, collect),
    ]
    assert await messages_at_pause(dsn, sql, agents + talkers(3), Go()) < 10_000 + SOON


@pytest.mark.slow
async def test_loops_in_many_tasks_are_each_paused(dsn, sql):
    async with Bus(dsn, agents=talkers(3)) as bus:
        for _ in range(4):
            await bus.start(Say())
        await bus.run_until_idle()
    assert await sql.count("tasks WHERE status = 'paused'") == 4


@pytest.mark.slow
async def test_a_loop_of_agents_over_http_is_paused(api, sql):
    ok(await api.put("/api/agents/Echo", json={"subscriptions": [{"type": "Say"}]}))
    await start(api, "Say", task_id="root")
    answers = {"messages": [{"type": "Say", "payload": {}}] * 4}
    while claimed := ok(await api.post("/api/agents/Echo/claim", json={"limit": 50}))["deliveries"]:
        for delivery in claimed:
            ok(await api.post(f"/api/leases/{delivery['lease']}/complete", json=answers))
        assert await sql.count("outbox") < SOON
    assert await sql.value("SELECT status FROM postbus.tasks") == "paused"


async def test_every_front_end_names_the_loop_and_its_remedy(dsn, sql, api, caplog):
    named = "Say messages from Talker0, Talker1 and Talker2 keep causing more"
    async with Bus(dsn, agents=talkers(3)) as bus:
        task = await bus.start(Say(), task_id="root")
        await bus.run_until_idle()
        finding = (await task.explain()).findings[0]
    assert finding.kind == "loop"
    assert [each.split()[1] for each in finding.commands] == ["cancel", "budget", "resume"]
    because = ok(await api.post("/api/tasks/root/budget", json={"tokens": 5}))["paused_because"]
    for text in (finding.text, because, caplog.text):
        assert named in text
        assert "give it a budget of messages" in text
    assert named in ok(await api.get("/dashboard/overview"))["stuck"][0]["loop_found"]
    assert [each["task_id"] for each in ok(await api.get("/api/tasks?status=paused"))["items"]] == ["root"]
    assert await sql.rows("SELECT actor, action FROM postbus.audit WHERE action = 'paused'") == [("postbus", "paused")]


def halving(levels):
    """A recursion that ends, but looks like a loop until then. It has 2 ** levels - 1 messages."""

    def halve(ctx, message):
        for _ in range(2 * (message.n + 1 < levels)):
            ctx.publish(Say(n=message.n + 1))

    return agent("Halver", Say, halve)


@pytest.mark.parametrize("remedy", ["resume", "budget"])
@pytest.mark.slow
async def test_a_resume_or_a_budget_of_messages_lets_a_recursion_finish(dsn, sql, remedy):
    async with Bus(dsn, agents=[halving(14)]) as bus:
        task = await bus.start(Say())
        await bus.run_until_idle()
        assert await task.status() == "paused"
        assert await (task.resume() if remedy == "resume" else task.set_budget(Budget(messages=20_000)))
        await bus.run_until_idle()
    assert await sql.count("handled") == 2**14 - 1


@pytest.mark.slow
async def test_an_ancestors_budget_of_messages_replaces_the_guard(dsn, sql):
    async def lead(ctx):
        ctx.start(Say())

    async with Bus(dsn, agents=[job(lead), *talkers(3)]) as bus:
        await bus.start(Go(), budget=Budget(messages=8000))
        await bus.run_until_idle()
    assert await sql.count("outbox") > 8000
    assert await sql.count("_tasks WHERE loop_found IS NOT NULL") == 0


@pytest.mark.slow
async def test_a_cancel_lifts_the_pause_and_a_loop_after_the_end_is_paused_again(dsn, sql):
    agents = [*talkers(3), agent("Mourner", TaskCancelled, fan_out(Page, 1)), agent("Pager", Page, fan_out(Page, 2))]
    async with Bus(dsn, agents=agents) as bus:
        task = await bus.start(Say())
        await bus.run_until_idle()
        assert await task.cancel()
        await bus.run_until_idle()
    assert "Page messages from Pager keep" in await sql.value("SELECT loop_found FROM postbus._tasks")
    assert await sql.column("SELECT DISTINCT type FROM postbus.pending") == ["Page"]


@pytest.mark.slow
async def test_a_loop_that_was_cancelled_since_its_sample_is_not_paused(dsn, sql):
    async with Bus(dsn, agents=talkers(3)) as bus:
        await bus.start(Say(), task_id="root")
        await bus.run_until_idle()
    await sql.execute("SELECT postbus._cancel('root')")  # its deliveries have yet to be withdrawn
    assert await sql.count("_deliveries") > 1000
    assert not await sql.value("SELECT postbus._pause_loop('root', '{Say}', 1000, 'A loop.')")


def detaching(ctx, message):
    for n in range(2):
        ctx.start(Say(n=n), detached=True)


LOOSE_LOOPS = {
    "talkers": lambda: talkers(3),
    "mailboxes": lambda: talkers(3, base=Agent[Nothing]),
    "detached": lambda: [agent("Starter", Say, detaching)],
    "detached in stages": lambda: [agent("Pager", Say, fan_out(Page, 1)), agent("Starter", Page, detaching)],
}


@pytest.mark.parametrize("shape", LOOSE_LOOPS)
@pytest.mark.slow
async def test_a_loop_that_no_task_holds_becomes_dead_letters(dsn, sql, cli, caplog, shape):
    async with Bus(dsn, agents=LOOSE_LOOPS[shape]()) as bus:
        await bus.publish(Say())
        async with Bus(dsn, agents=LOOSE_LOOPS[shape]()) as other, running(bus), running(other):
            await until(lambda: "were made dead letters" in caplog.text, timeout=200)
        assert await sql.count("pending") == 0
    (error,) = await sql.column("SELECT DISTINCT error FROM postbus.dead_letters")
    assert "Say messages from" in error
    assert await sql.count("outbox WHERE sender <> 'postbus'") < SOON
    await cli.ok("discard", *shlex.split(error.rpartition(": ")[2]))
    assert await sql.count("dead_letters") == 0


@pytest.mark.slow
async def test_one_tenants_loop_with_no_task_makes_no_dead_letter_of_anothers_work(dsn, sql, caplog):
    def answer(ctx, message):
        for _ in range(2 if ctx.tenant == "looping" else 1):
            ctx.publish(Say(), delay=3600 * (ctx.tenant == "calm"))

    async with Bus(dsn, agents=[agent("Talker", Say, answer)]) as bus:
        for tenant in ("calm", "looping"):
            await bus.publish(Say(), tenant=tenant)
        async with running(bus):
            await until(lambda: "were made dead letters" in caplog.text, timeout=200)
    assert await sql.column("SELECT DISTINCT tenant FROM postbus.dead_letters") == ["looping"]
    assert await sql.column("SELECT tenant FROM postbus.pending") == ["calm"]


@pytest.mark.slow
async def test_replays_let_a_recursion_with_no_task_finish(dsn, sql, cli):
    async with Bus(dsn, agents=[halving(13)]) as bus:
        await bus.publish(Say())
        await bus.run_until_idle()
        assert await sql.count("dead_letters")
        while await sql.count("dead_letters"):
            await cli.ok("replay", "--failed", "--error", "A loop seems")
            await bus.run_until_idle()
    assert await sql.count("handled") == 2**13 - 1


@pytest.mark.parametrize("shape", ["small recursions", "a fan-out after a chain"])
@pytest.mark.slow
async def test_honest_work_with_no_task_runs(dsn, sql, shape):
    def speak(ctx, message):
        next_round(Say, 1, 500)(ctx, message)
        fan_out(Part, 3000 * (message.n == 499))(ctx)

    chain = [agent("Speaker", Say, speak), agent("Hand", Part, lambda ctx, _: ctx.publish(Say(n=500)))]
    agents, firsts, messages = ([halving(9)], 16, 16 * 511) if shape == "small recursions" else (chain, 1, 6500)
    async with Bus(dsn, agents=agents) as bus:
        for _ in range(firsts):
            await bus.publish(Say())
        await bus.run_until_idle()
    assert await sql.count("handled") == messages


# Honest jobs. Each has far more than 1,000 deliveries outstanding at some time.


def after_every(count, then):
    """A coordinator's handler, which calls `then` for every `count` messages that have one number."""
    seen = Counter()

    def collect(ctx, message):
        seen[message.n] += 1
        if seen[message.n] % count == 0:
            then(ctx, message)

    return collect


def passing(kind, count=1):
    def publish(ctx, message):
        for _ in range(count):
            ctx.publish(kind(n=message.n))

    return publish


def next_round(kind, count, rounds):
    def publish(ctx, message):
        if message.n + 1 < rounds:
            passing(kind, count)(ctx, kind(n=message.n + 1))

    return publish


@pytest.mark.slow
async def test_a_fan_out_with_replies_to_a_coordinator_runs(dsn, sql):
    parts = 2500
    agents = [
        agent("Lead", Go, fan_out(Part, parts)),
        agent("Hand", Part, passing(Done)),
        agent("End", Done, after_every(parts, lambda ctx, _: ctx.complete()), Agent[Nothing], per="task"),
    ]
    await assert_runs_to_its_end(dsn, sql, agents, Go(), 1 + 2 * parts)


@pytest.mark.parametrize("rounds", [1, 3])
@pytest.mark.slow
async def test_a_fan_out_of_three_levels_runs_also_in_rounds(dsn, sql, rounds):
    agents = [
        agent("Lead", Go, passing(Page, 12)),
        agent("Pager", Page, passing(Say, 12)),
        agent("Sayer", Say, passing(Part, 12)),
        agent("Hand", Part, passing(Done)),
        agent("End", Done, after_every(12**3, next_round(Go, 1, rounds))),
    ]
    await assert_runs_to_its_end(dsn, sql, agents, Go(), rounds * (1 + 12 + 12**2 + 2 * 12**3))


@pytest.mark.slow
async def test_a_recursion_of_three_levels_runs(dsn, sql):
    await assert_runs_to_its_end(
        dsn, sql, [agent("Splitter", Say, next_round(Say, 18, 4))], Say(), 1 + 18 + 18**2 + 18**3
    )


@pytest.mark.slow
async def test_pages_of_parts_that_are_each_refined_run(dsn, sql):
    def turn(ctx, message):
        fan_out(Part, 1000)(ctx)
        next_round(Page, 1, 3)(ctx, message)

    agents = [
        agent("Pager", Page, turn),
        agent("Writer", Part, passing(Done)),
        agent("Critic", Done, next_round(Part, 1, 3)),
    ]
    await assert_runs_to_its_end(dsn, sql, agents, Page(), 3 * (1 + 6000))


@pytest.mark.slow
async def test_rounds_of_fan_out_run(dsn, sql):
    agents = [
        agent("Lead", Go, passing(Part, 1500)),
        agent("Hand", Part, passing(Done)),
        agent("End", Done, after_every(1500, next_round(Part, 1500, 4))),
    ]
    await assert_runs_to_its_end(dsn, sql, agents, Go(), 1 + 4 * 3000)


@pytest.mark.slow
async def test_a_team_of_1000_turns_runs_while_its_observers_are_down(dsn, sql):
    def speak(ctx, message):
        fan_out(Done, 2)(ctx)
        next_round(Say, 1, 1000)(ctx, message)

    async with Bus(dsn, agents=[agent("Watcher", Say | Done, print), agent("Scribe", Say, print)]):
        pass
    await assert_runs_to_its_end(dsn, sql, [agent("Speaker", Say, speak)], Say(), 3000)
    assert await sql.count("pending") == 4000


@pytest.mark.slow
async def test_10000_children_run(dsn, sql):
    def lead(ctx, message):
        for n in range(10_000):
            ctx.start(Part(n=n), to="Hand")

    agents = [agent("Lead", Go, lead), agent("Hand", Part, lambda ctx, message: None)]
    await assert_runs_to_its_end(dsn, sql, agents, Go(), 10_001)


@pytest.mark.slow
async def test_a_fan_out_after_a_long_conversation_runs(dsn, sql):
    def speak(ctx, message):
        next_round(Say, 1, 500)(ctx, message)
        if message.n == 499:
            fan_out(Part, 3000)(ctx)

    agents = [agent("Speaker", Say, speak), agent("Hand", Part, lambda ctx, _: ctx.publish(Say(n=500)))]
    await assert_runs_to_its_end(dsn, sql, agents, Say(), 500 + 6000)
