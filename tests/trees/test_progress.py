"""ctx.progress shows while the handler runs, is stored by its end, and never goes back in a retrace."""

import asyncio
import threading

import pytest
from pydantic import BaseModel

from postbus import Agent, Bus, Context, Reject, handler
from tests.support import running, until
from tests.support.cli import Cli
from tests.support.jobs import Go, dead_letter, job


class Tally(BaseModel):
    done: int = 0


async def shown(sql):
    return await sql.value("SELECT progress::text FROM postbus.tasks")


@pytest.fixture
async def writes(sql):
    """Returns every value that reached the table."""
    await sql.value("CREATE TABLE writes (n serial, value text)")
    await sql.value(
        "CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS "
        "$$ BEGIN INSERT INTO public.writes (value) VALUES (NEW.value); RETURN NULL; END $$"
    )
    await sql.value(
        "CREATE TRIGGER note AFTER INSERT OR UPDATE ON postbus._progress FOR EACH ROW EXECUTE FUNCTION note()"
    )
    return lambda: sql.column("SELECT value FROM writes ORDER BY n")


async def test_it_shows_while_a_step_runs_in_a_thread(dsn, sql):
    go_on = threading.Event()

    async def work(ctx):
        def crunch() -> None:
            ctx.progress({"tally": Tally(done=3)})
            go_on.wait(30)

        await ctx.step("crunch", crunch)

    async with Bus(dsn, agents=[job(work)]) as bus, running(bus):
        await bus.start(Go())
        try:
            assert await until(lambda: shown(sql)) == '{"tally": {"done": 3}}'
        finally:
            go_on.set()


@pytest.mark.parametrize("ending", ["commit", "failure", "suspension", "session"])
async def test_calls_are_coalesced_and_the_last_is_stored_by_the_end(dsn, sql, writes, ending):
    async def work(ctx):
        ctx.progress(-1)
        await until(lambda: ctx.fetch("SELECT FROM postbus.tasks WHERE progress = '-1'"))
        if ending == "session":
            await ctx.session()
        for n in range(1000):
            ctx.progress(n)
        if ending == "failure":
            raise Reject("no")
        if ending == "suspension":
            await ctx.wait_for("never")

    async with Bus(dsn, agents=[job(work)]) as bus:
        await bus.start(Go())
        await bus.run_until_idle()
    assert await writes() == ["-1", "999"]


def nothing() -> None:
    pass


async def in_line(ctx):
    ctx.progress(0)
    await ctx.step("a", nothing)
    ctx.progress(1)
    await ctx.step("b", lambda: ctx.progress(2))
    await ctx.wait_for("go")


async def in_branches(ctx):
    done = []

    async def part(name):
        await ctx.step(name, nothing)
        done.append(name)
        ctx.progress(len(done))
        await asyncio.sleep(0.15)  # so that each value gets written

    await asyncio.gather(part("a"), part("b"))
    await ctx.wait_for("go")


async def in_a_step(ctx):
    async def outer() -> None:
        ctx.progress(1)
        await ctx.step("inner", nothing)
        ctx.progress(2)
        await ctx.wait_for("go")

    ctx.progress(0)
    await ctx.step("outer", outer)


@pytest.mark.parametrize("deploys", [False, True])
@pytest.mark.parametrize("begin", [in_line, in_branches, in_a_step])
async def test_a_retrace_writes_nothing_and_what_follows_it_does(dsn, sql, writes, begin, deploys):
    async def work(ctx):
        await begin(ctx)
        await ctx.wait_for("again")
        ctx.progress(3)

    async with Bus(dsn, agents=[job(work)], version="1") as bus:
        task = await bus.start(Go())
        await bus.run_until_idle()
    before = await writes()
    assert before[-1] == "2"
    async with Bus(dsn, agents=[job(work)], version="2" if deploys else "1") as bus:
        await bus.task(task.id).signal("go")
        await bus.run_until_idle()
        assert await writes() == before
        await bus.task(task.id).signal("again")
        await bus.run_until_idle()
    assert await writes() == [*before, "3"]


async def test_a_step_that_new_code_left_out_does_not_hide_progress(dsn, sql):
    async def old(ctx):
        await ctx.step("gone", nothing)
        raise Reject("broken")

    async def new(ctx):
        await ctx.step("count", lambda: 1)
        ctx.progress(1)

    async with Bus(dsn, agents=[job(old)], version="1") as bus:
        task = await bus.start(Go())
        await bus.run_until_idle()
    async with Bus(dsn, agents=[job(new)], version="2") as bus:
        await bus.task(task.id).replay(keep_steps=True)
        await bus.run_until_idle()
    assert await shown(sql) == "1"


async def test_a_run_that_lost_its_claim_writes_none(dsn, sql):
    ended = asyncio.Event()

    async def work(ctx):
        await sql.value("UPDATE postbus._deliveries SET token = token + 1")
        ctx.progress(1)
        await ctx._run.resources.progress.flush()
        ended.set()

    async with Bus(dsn, agents=[job(work)]) as bus, running(bus):
        await bus.start(Go())
        await ended.wait()
        assert await shown(sql) is None


@pytest.mark.parametrize(
    ("value", "has_task", "error"),
    [(1, False, "ctx.progress needs a task"), ("x" * 20_000, True, "the limit is 16,384"), ({1}, True, "The progress")],
    ids=["no task", "too large", "no JSON"],
)
async def test_misuse_gets_a_clear_error(dsn, sql, value, has_task, error):
    async def work(ctx):
        ctx.progress(value)

    async with Bus(dsn, agents=[job(work)]) as bus, running(bus):
        await (bus.start(Go()) if has_task else bus.publish(Go()))
        assert error in (await dead_letter(sql))["error"]


class Counter(Agent[Tally]):
    @handler
    async def on_go(self, message: Go, ctx: Context) -> None:
        self.state.done += 1
        ctx.progress(self.state)


counters = Bus(agents=[Counter])


async def test_a_rebuild_writes_none(dsn, sql, writes):
    async with Bus(dsn, agents=[Counter]) as bus:
        await bus.start(Go())
        await bus.run_until_idle()
    await Cli(dsn).ok("rebuild", f"{__name__}:counters", "Counter")
    assert await writes() == ['{"done":1}']
