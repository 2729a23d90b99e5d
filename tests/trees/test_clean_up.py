"""A cancel or a time-out reaches the handler as a cancellation, and the steps of its clean-up run."""

import asyncio
import threading
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import pytest
from pydantic import BaseModel

from postbus import Agent, Budget, Bus, Context, InvalidInput, Reject, Retry, handler
from postbus._engine import cancelling
from postbus._engine.run import Run
from tests.support import running, until
from tests.support.jobs import Go, Note, dead_letter, job, notes_sent, until_suspended
from tests.support.trees import Part, Undo, child, forever, witness


class Lab:
    """`did` has the steps that ran. `stay` is where the handler is when its task is stopped."""

    def __init__(self, how="suspended"):
        self.how = how
        self.did = []
        self.staying = 0

    async def step(self, ctx, name, **options):
        async def do():
            self.did.append(name)

        await ctx.step(name, do, **options)

    async def hang(self):
        self.staying += 1
        await asyncio.Event().wait()

    async def stay(self, ctx, name="work"):
        if self.how == "suspended":
            await ctx.wait_for(name)
        elif self.how == "outside steps":
            await self.hang()
        else:
            await ctx.step(name, self.hang)

    @asynccontextmanager
    async def machine(self, ctx, name=""):
        await self.step(ctx, f"rent{name}")
        try:
            yield
        finally:
            await self.step(ctx, f"back{name}")


@pytest.fixture
def halts(monkeypatch):
    """Gains an item whenever a run hears of its task's halt."""
    heard, original = [], Run.halt
    monkeypatch.setattr(Run, "halt", lambda run: (original(run), heard.append(run)))
    return heard


async def stopped(sql):
    await sql.until_count("pending", 0)
    assert await sql.column("SELECT error FROM postbus.failures") == []
    assert await sql.count("withdrawn") == 1


async def in_finally(lab, ctx):
    await lab.step(ctx, "rent")
    try:
        await lab.stay(ctx)
        await lab.step(ctx, "ship")
    finally:
        await lab.step(ctx, "back")


async def in_except(lab, ctx):
    await lab.step(ctx, "rent")
    try:
        await lab.stay(ctx)
    except asyncio.CancelledError:
        await asyncio.sleep(0.06)
        await lab.step(ctx, "back", once=True)
        raise


async def in_an_exit(lab, ctx):
    async with AsyncExitStack() as stack:
        await lab.step(ctx, "rent")
        stack.push_async_callback(lab.step, ctx, "back")
        await lab.stay(ctx)


async def swallowed(lab, ctx):
    async with lab.machine(ctx):
        with suppress(asyncio.CancelledError):
            await lab.stay(ctx)
        await lab.step(ctx, "ship")


async def swallowed_and_then_another_error(lab, ctx):
    async with lab.machine(ctx):
        with suppress(asyncio.CancelledError):
            await lab.stay(ctx)
        try:
            int("no")
        except ValueError:
            await lab.step(ctx, "ship")


async def swallowed_by_gather(lab, ctx):
    async with lab.machine(ctx):
        await asyncio.gather(lab.stay(ctx), return_exceptions=True)
        await lab.step(ctx, "ship")


async def in_a_task_of_the_block(lab, ctx):
    await lab.step(ctx, "rent")
    try:
        await lab.stay(ctx)
    finally:
        await asyncio.gather(ctx.step("outer", lambda: lab.step(ctx, "back")), ctx.sleep(0.01))


async def two_steps_deep(lab, ctx):
    async def inner():
        async with lab.machine(ctx):
            await lab.stay(ctx)

    async def outer():
        await ctx.step("inner", inner)
        await lab.step(ctx, "ship")

    await ctx.step("outer", outer)


async def in_a_task_that_nobody_awaits(lab, ctx):
    await asyncio.wait([asyncio.create_task(in_finally(lab, ctx))])
    await lab.step(ctx, "ship too")


async def after_a_gather(lab, ctx):
    await asyncio.gather(asyncio.wait_for(lab.step(ctx, "rent"), 50))
    try:
        await lab.stay(ctx)
    finally:
        await lab.step(ctx, "back")


async def in_the_except_of_a_time_out(lab, ctx):
    async with lab.machine(ctx):
        try:
            await ctx.wait_for("approval", timeout=0)
        except TimeoutError:
            await ctx.wait_for("escalation") if lab.how == "suspended" else await asyncio.sleep(0)
        await lab.stay(ctx)


SHAPES = [
    in_finally,
    in_except,
    in_an_exit,
    swallowed,
    swallowed_and_then_another_error,
    swallowed_by_gather,
    in_a_task_of_the_block,
    two_steps_deep,
    in_a_task_that_nobody_awaits,
    after_a_gather,
    in_the_except_of_a_time_out,
]


def job_of(shape, lab, **options):
    async def work(ctx):
        await shape(lab, ctx)

    return job(work, **options)


async def until_staying(sql, lab, count=1):
    await (until_suspended(sql) if lab.how == "suspended" else until(lambda: lab.staying == count))


@pytest.mark.parametrize("how", ["suspended", "in a step", pytest.param("outside steps", marks=pytest.mark.slow)])
@pytest.mark.parametrize("shape", SHAPES)
async def test_the_clean_up_runs_and_nothing_else(dsn, sql, shape, how):
    lab = Lab(how)
    async with Bus(dsn, agents=[job_of(shape, lab)]) as bus, running(bus):
        task = await bus.start(Go())
        await until_staying(sql, lab)
        assert lab.did == ["rent"]
        await task.cancel()
        await stopped(sql)
    assert lab.did == ["rent", "back"]


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
async def test_a_clean_up_that_is_cut_short_after_each_step_retraces(scratch_bus, shape):
    lab = Lab()
    async with scratch_bus(agents=[job_of(shape, lab)], interrupt=True) as bus:
        await bus.start(Go(), deadline=60)
        await bus.skip(61)
    assert lab.did == ["rent", "back"]


@pytest.mark.parametrize("how", ["suspended", "in a step", "outside steps"])
@pytest.mark.parametrize("fan_out", ["gather", "group"])
async def test_every_branch_cleans_up(dsn, sql, fan_out, how):
    lab = Lab(how)

    async def branch(ctx, n):
        async with lab.machine(ctx, n):
            await lab.stay(ctx, f"work{n}")

    async def work(ctx):
        async with lab.machine(ctx):
            if fan_out == "gather":
                await asyncio.gather(*(branch(ctx, n) for n in range(3)))
            else:
                async with asyncio.TaskGroup() as group:
                    for n in range(3):
                        group.create_task(branch(ctx, n))
            lab.did.append("went on")

    async with Bus(dsn, agents=[job(work)]) as bus, running(bus):
        task = await bus.start(Go())
        await until_staying(sql, lab, 3)
        await task.cancel()
        await stopped(sql)
    assert sorted(lab.did[4:]) == ["back", "back0", "back1", "back2"]


@pytest.mark.parametrize("is_rerun", [False, True])
@pytest.mark.parametrize("block", ["finally", "except", "branch"])
async def test_a_clean_up_that_was_under_way_goes_to_its_end(dsn, sql, halts, block, is_rerun):
    lab, may_end, began = Lab("in a step"), asyncio.Event(), []

    async def slow():
        began.append(1)
        await may_end.wait()
        lab.did.append("slow")

    async def use(ctx):
        await lab.step(ctx, "rent")
        try:
            if block == "except":
                raise ValueError
        except ValueError:
            await ctx.step("slow", slow)
            await lab.step(ctx, "back")
            raise
        finally:
            if block != "except":
                await ctx.step("slow", slow)
                await asyncio.sleep(0.06)
                await lab.step(ctx, "back")
        await lab.step(ctx, "ship")

    async def work(ctx):
        if block != "branch":
            await use(ctx)
            return
        async with asyncio.TaskGroup() as group:
            group.create_task(use(ctx))
            group.create_task(lab.stay(ctx))

    async with Bus(dsn, agents=[job(work)], drain_timeout=0) as bus:
        task = await bus.start(Go())
        if is_rerun:
            async with running(bus):
                await until(lambda: began)
            await task.cancel()
        async with running(bus):
            await until(lambda: len(began) == 1 + is_rerun)
            await task.cancel()
            await until(lambda: halts)
            await asyncio.sleep(0.1)  # in which a wrong cancellation would come
            may_end.set()
            await stopped(sql)
    assert (lab.did, len(began)) == (["rent", "slow", "back"], 1 + is_rerun)


@pytest.mark.parametrize("then", ["wait", "flush", "once", "undo", "sleep"])
async def test_a_step_that_ends_as_the_halt_comes_is_handed_over_and_nothing_after_it_runs(dsn, sql, then):
    lab = Lab()

    async def rent(ctx):
        await sql.execute("SELECT postbus._cancel($1)", ctx.task_id)  # which tells no worker yet
        return "m1"

    async def work(ctx):
        await ctx.step("rent", lambda: rent(ctx))
        try:
            if then == "flush":
                ctx.publish(Note(text="no"))
                await ctx.flush()
            elif then in ("wait", "sleep"):
                await (forever(ctx) if then == "wait" else asyncio.sleep(0))
            else:
                await lab.step(ctx, "ship", **({"once": True} if then == "once" else {"undo": Undo(what="no")}))
            lab.did.append("went on")
        finally:
            await lab.step(ctx, "back")

    async with Bus(dsn, agents=[job(work)]) as bus:
        await bus.start(Go())
        await bus.run_until_idle()
    await stopped(sql)
    assert (lab.did, await notes_sent(sql)) == (["back"], [])
    assert await sql.value("SELECT result #>> '{}' FROM postbus.steps WHERE name = 'rent'") == "m1"


@pytest.mark.parametrize("write", ["wait", "flush", "once", "undo"])
async def test_a_halt_that_comes_in_answer_to_a_write_does_not_pass_for_its_success(dsn, sql, write):
    lab = Lab()

    async def work(ctx):
        try:
            await sql.execute("SELECT postbus._cancel($1)", ctx.task_id)
            ctx.spend(tokens=7)
            if write == "flush":
                ctx.publish(Note(text="no"))
                await ctx.flush()
            elif write == "wait":
                await forever(ctx)
            else:
                await lab.step(ctx, "ship", **({"once": True} if write == "once" else {"undo": Undo(what="no")}))
            lab.did.append("went on")
        finally:
            await lab.step(ctx, "back")

    async with Bus(dsn, agents=[job(work)]) as bus:
        await bus.start(Go())
        await bus.run_until_idle()
    await stopped(sql)
    assert (lab.did, await notes_sent(sql)) == (["back"], [])
    assert await sql.value("SELECT tokens FROM postbus.tasks") == 7
    assert await sql.count("steps WHERE status = 'outcome unknown'") == 0


async def cancelled_while_suspended(dsn, *agents, **options):
    async with Bus(dsn, agents=list(agents)) as bus:
        task = await bus.start(Go(), **options)
        await bus.run_until_idle()
        await task.cancel()
        await bus.run_until_idle()


async def test_a_clean_up_commits_no_state_message_or_outcome_and_says_so(dsn, sql, caplog):
    lab = Lab()

    class Count(BaseModel):
        n: int = 0

    class Job(Agent[Count]):
        @handler
        async def on_go(self, message: Go, ctx: Context) -> None:
            try:
                await forever(ctx)
            except asyncio.CancelledError:
                self.state.n += 1
                ctx.publish(Note(text="bye"))
                await ctx.flush()
                await ctx.cancel(ctx.start(Part()))
                ctx.complete("done")
                await ctx.sleep(0.01)
                await lab.step(ctx, "back")

    await cancelled_while_suspended(dsn, Job)
    await stopped(sql)
    assert (lab.did, await notes_sent(sql), await sql.count("_states")) == (["back"], [], 0)
    assert await sql.column("SELECT status FROM postbus.tasks") == ["cancelled"]
    assert "ctx.publish after its task was stopped" in caplog.text and "TaskCancelled" in caplog.text


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda ctx: ctx.ask(Part(), to="Child"), "waits for nobody. Pass undo="),
        (lambda ctx: ctx.wait_for("more"), "waits for nobody"),
        (lambda ctx: ctx.join(["other"]), "waits for nobody"),
        (lambda ctx: ctx.sleep(3600), "has 30 s in all"),
        (lambda ctx: ctx.step("back", int, undo=Undo(what="")), "undo= can no longer be stored"),
    ],
)
async def test_what_a_clean_up_cannot_do_is_a_dead_letter(dsn, sql, call, text):
    async def work(ctx):
        try:
            await forever(ctx)
        finally:
            await call(ctx)

    await cancelled_while_suspended(dsn, job(work), child(forever))
    assert text in (await dead_letter(sql))["error"]


@pytest.mark.parametrize("in_branch", [False, True])
async def test_a_clean_up_step_that_keeps_failing_is_a_dead_letter_that_holds_no_undo(dsn, sql, in_branch):
    tries, seen, stamps = [], [], set()

    async def give_back():
        tries.append(1)
        raise OSError("The lab is closed.")

    async def use(ctx):
        await ctx.step("rent", int, undo=Undo(what="rent"))
        try:
            await forever(ctx)
        finally:
            if ctx.task_id and (await ctx.fetch("SELECT 1")):
                stamps.add(stamp := (ctx.now(), ctx.uuid()))
                await ctx.step("log", str, stamp)
                await ctx.step("back", give_back)

    async def work(ctx):
        await (asyncio.gather(ctx.wait_for("other"), use(ctx)) if in_branch else use(ctx))

    async with Bus(dsn, agents=[job(work), witness(seen)]) as bus, running(bus):
        task = await bus.start(Go())
        await until_suspended(sql)
        await task.cancel()
        error = (await dead_letter(sql))["error"]
        await until(lambda: "rent" in seen)
    assert error.startswith("OSError: The lab is closed.") and "clean-up" in error
    assert (len(tries), len(stamps)) == (3, 1)


async def test_a_clean_up_step_has_its_own_retries_and_is_charged_although_the_budget_is_spent(dsn, sql):
    tries = []

    async def give_back(ctx):
        tries.append(1)
        if len(tries) < 3:
            raise OSError
        ctx.spend(tokens=5)

    async def work(ctx):
        await ctx.step("rent", lambda: ctx.spend(tokens=500))
        try:
            await ctx.step("work", int)
        finally:
            await ctx.step("back", lambda: give_back(ctx), retry=Retry(attempts=3, delay=0.01))

    await cancelled_while_suspended(dsn, job(work), budget=Budget(tokens=100))
    await stopped(sql)
    assert (len(tries), await sql.value("SELECT tokens FROM postbus.tasks")) == (3, 505)
    assert await sql.count("steps WHERE name = 'work'") == 0


async def test_a_clean_up_past_the_grace_period_is_a_dead_letter(dsn, sql, monkeypatch):
    monkeypatch.setattr(cancelling, "GRACE", 0.3)
    lab = Lab()

    async def work(ctx):
        async with lab.machine(ctx):
            try:
                await forever(ctx)
            finally:
                await ctx.step("slow", lab.hang)

    await cancelled_while_suspended(dsn, job(work))
    assert "within 0.3 s. It was in step 'slow'" in (await dead_letter(sql))["error"]


async def test_an_error_before_the_cancellation_is_a_plain_stop(dsn, sql):
    runs = []

    async def work(ctx):
        runs.append(1)
        if len(runs) > 1:
            raise Reject("broken")
        await forever(ctx)

    await cancelled_while_suspended(dsn, job(work))
    await stopped(sql)


async def test_a_shutdown_hands_a_clean_up_back_and_verify_accepts_it(dsn, sql):
    lab = Lab()

    async def work(ctx):
        async with lab.machine(ctx):
            try:
                await forever(ctx)
            finally:
                await lab.step(ctx, "first")
                await ctx.step("slow", lambda: asyncio.sleep(0) if lab.staying else lab.hang())

    async with Bus(dsn, agents=[job(work)], drain_timeout=0) as bus, running(bus):
        task = await bus.start(Go())
        await until_suspended(sql)
        await task.cancel()
        await until(lambda: lab.staying)
    for version in (None, "new"):
        found = await Bus(dsn, agents=[job(work)], version=version).verify()
        assert (found.checked, found.stops, found.unsure) == (1, (), ())
    async with Bus(dsn, agents=[job(work)], version="new") as bus:
        await bus.run_until_idle()
    await stopped(sql)
    assert lab.did == ["rent", "first", "back"]


@pytest.mark.parametrize("how", ["suspended", "in a step"])
async def test_a_reopened_task_goes_on_if_it_ran_no_clean_up_step(dsn, sql, how):
    lab = Lab(how)

    async def work(ctx):
        await lab.step(ctx, "rent")
        await (ctx.step("work", int) if lab.staying else lab.stay(ctx))
        ctx.complete("done")

    async with Bus(dsn, agents=[job(work)]) as bus, running(bus):
        task = await bus.start(Go(), deadline=600)
        await until_staying(sql, lab)
        await sql.skip(600)
        await stopped(sql)
        await task.replay(deadline=600)
        await task.signal("work")
        assert (await task.result(20), lab.did) == ("done", ["rent"])


async def test_a_reopened_task_that_has_cleaned_up_stops_until_it_is_replayed_from_a_step(dsn, sql):
    lab = Lab()
    async with Bus(dsn, agents=[job_of(in_finally, lab)]) as bus:
        task = await bus.start(Go(), deadline=600)
        await bus.run_until_idle()
        await sql.skip(600)
        await bus.run_until_idle()
        with suppress(InvalidInput):  # the replay itself may see it first
            await task.replay(deadline=600)
            await bus.run_until_idle()
            assert "has cleaned up, with step 'back'" in (await dead_letter(sql))["error"]
        assert lab.did == ["rent", "back"]
        await task.replay(from_step="rent", deadline=600)
        await task.signal("work")
        await bus.run_until_idle()
    assert lab.did == ["rent", "back", "rent", "ship", "back"]


@pytest.mark.parametrize("how", ["suspended", "in a step", "between calls", "in its finally"])
async def test_a_plain_def_is_cancelled_in_a_blocking_call(dsn, sql, halts, how):
    lab, may_go_on = Lab(how), threading.Event()

    def pause():
        lab.staying += 1
        may_go_on.wait(30)

    def work(ctx):
        ctx.blocking.step("rent", lambda: lab.did.append("rent"))
        try:
            if how == "suspended":
                ctx.blocking.wait_for("work")
            elif how == "in a step":
                ctx.blocking.step("work", lab.hang)
            elif how == "between calls":
                pause()
                ctx.blocking.step("ship", lambda: lab.did.append("ship"))
        finally:
            if how == "in its finally":
                ctx.blocking.step("slow", pause)
            ctx.blocking.step("back", lambda: lab.did.append("back"))
        ctx.blocking.step("bill", lambda: lab.did.append("bill"))

    async with Bus(dsn, agents=[job(work)]) as bus, running(bus):
        task = await bus.start(Go())
        await until_staying(sql, lab)
        await task.cancel()
        await until(lambda: halts)
        await asyncio.sleep(0.1)  # in which a wrong cancellation would come
        may_go_on.set()
        await stopped(sql)
    assert lab.did == ["rent", "back"]
