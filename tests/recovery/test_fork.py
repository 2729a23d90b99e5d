"""A fork reuses the work before a step and leaves the original as it is, or is refused."""

import asyncio
from datetime import timedelta

import pytest
from pydantic import BaseModel

from postbus import Agent, Budget, Bus, Conflict, InvalidInput, Message, Reject, handler
from postbus.recovery.explain.history import history
from postbus.recovery.prune.passes import prune
from tests.support.forking import Calls, result, settled
from tests.support.jobs import Go, Note, job, notes_sent
from tests.support.trees import Part, Undo, child, forever, witness


@pytest.fixture
def calls():
    return Calls()


def essay(calls, **options):
    class Writer(Agent):
        @handler
        async def on_go(self, message: Go, ctx):
            names = ("outline", "draft", "polish")
            return [message.n] + [
                await calls.step(ctx, name, message.n, ctx.task_id, **options.get(name, {})) for name in names
            ]

    return Writer


async def test_a_fork_runs_from_its_step_with_its_own_keys_and_limits(dsn, sql, calls):
    async with Bus(dsn, agents=[essay(calls)]) as bus:
        task = await settled(bus, bus.start(Go(), to="Writer", task_id="t", deadline=600, budget=Budget(tokens=50)))
        before = await history(await task._db(), "t")
        await sql.skip(1000)
        assert await result(bus, task.fork(from_step="draft", task_id="f")) == [0, "outline1", "draft2", "polish2"]
        assert await result(bus, task.fork(message=Go(n=7))) == [7, "outline2", "draft3", "polish3"]
        again = bus.task("f").fork(from_step="polish", message=Go(n=8))
        assert await result(bus, again) == [8, "outline1", "draft2", "polish4"]
        assert await history(await task._db(), "t") == before
    assert await sql.value("SELECT count(DISTINCT idempotency_key) FROM postbus.steps WHERE name = 'polish'") == 4
    assert await sql.count("_tasks WHERE max_tokens = 50 AND deadline = created_at + interval '600s'") == 4


async def test_the_same_id_twice_is_one_fork_and_bad_input_makes_none(dsn, sql, calls):
    async with Bus(dsn, agents=[essay(calls)]) as bus:
        task = await settled(bus, bus.start(Go(), to="Writer", task_id="t"))
        await asyncio.gather(*(task.fork(from_step="draft", task_id="f") for _ in range(3)))
        assert (await asyncio.to_thread(bus.blocking.task("t").fork, from_step="draft", task_id="f")).id == "f"
        for taken in ("f", "t"):
            with pytest.raises(Conflict):
                await task.fork(from_step="polish", task_id=taken)
        with pytest.raises(InvalidInput, match="Its steps are 'outline', 'draft', 'polish'"):
            await task.fork(from_step="drat")
        with pytest.raises(InvalidInput, match="began with a Go"):
            await task.fork(message=Note(text=""))
        assert "postbus fork t --from-step draft" in (await task.replay(from_step="draft")).notes[0]
    assert await sql.count("tasks") == 2


async def test_an_unsafe_step_runs_again_only_if_it_is_named(dsn, calls):
    async with Bus(dsn, agents=[essay(calls, draft={"once": True})]) as bus:
        task = await settled(bus, bus.start(Go(), to="Writer"))
        later = await settled(bus, task.fork(from_step="polish"))
        for original, step in ((task, None), (task, "outline"), (task, "draft"), (later, "draft")):
            with pytest.raises(InvalidInput, match="--repeat draft"):
                await original.fork(from_step=step)
        assert calls["draft"] == 1
        assert (await result(bus, task.fork(from_step="draft", repeat=["draft"])))[2] == "draft2"


class Done(Message):
    text: str


class Found(BaseModel):
    texts: list[str] = []


def team(calls, per="task"):
    class Lead(Agent[Found], per=per):
        @handler
        async def on_go(self, message: Go, ctx):
            self.state.texts.append(await calls.step(ctx, "plan"))
            ctx.publish(Note(text="planned"))
            ctx.publish(Part(n=0))
            ctx.publish(Part(n=1))

        @handler
        async def on_done(self, message: Done, ctx):
            self.state.texts.append(message.text)
            if len(self.state.texts) == 3:
                ctx.complete([*sorted(self.state.texts), await calls.step(ctx, "sum")])

    async def part(ctx, n):
        ctx.publish(Done(text=await calls.step(ctx, f"part{n}-")))

    return [Lead, child(part)]


@pytest.mark.parametrize("per", ["task", "key"])
async def test_a_fork_in_a_later_handler_has_the_state_of_then_and_what_was_beside_it(dsn, sql, calls, per):
    async with Bus(dsn, agents=team(calls, per)) as bus:
        task = await settled(bus, bus.start(Go(), task_id="t"))
        assert await result(bus, task.fork(from_step="sum")) == ["part0-1", "part1-1", "plan1", "sum2"]
        assert await result(bus, task.fork(from_step="part0-")) == ["part0-2", "part1-1", "plan1", "sum3"]
        with pytest.raises(InvalidInput, match="no effect"):
            await task.fork(from_step="sum", message=Go(n=1))
    async with Bus(dsn) as bus:
        with pytest.raises(InvalidInput, match="--bus MODULE:BUS"):
            await bus.task("t").fork(from_step="sum")


async def test_state_that_other_tasks_share_refuses_a_fork(dsn, sql, calls):
    async with Bus(dsn, agents=team(calls, "key")) as bus:
        task = await settled(bus, bus.start(Go(), key="acme"))
        for step in (None, "sum"):
            with pytest.raises(InvalidInput, match="Lead under the key 'acme', which other tasks share"):
                await task.fork(from_step=step)
    assert await sql.count("tasks") == 1


async def test_asks_and_flushes_before_the_step_are_not_sent_again_and_a_callee_can_be_forked(dsn, sql, calls):
    async def part(ctx, n):
        return [await calls.step(ctx, f"look{n}-", once=n == 1), await calls.step(ctx, f"say{n}-")]

    async def work(ctx):
        ctx.publish(Note(text="begun"))
        await ctx.flush()
        replies = [await ctx.ask(Part(n=n), to="Child") for n in (0, 1)]
        ctx.complete([*replies[0], *replies[1], await calls.step(ctx, "sum")])

    async with Bus(dsn, agents=[job(work), child(part)]) as bus:
        task = await settled(bus, bus.start(Go()))
        assert await result(bus, task.fork(from_step="sum")) == ["look0-1", "say0-1", "look1-1", "say1-1", "sum2"]
        assert await result(bus, task.fork(from_step="say1-")) == ["look0-1", "say0-1", "look1-1", "say1-2", "sum3"]
        with pytest.raises(InvalidInput, match="--repeat look1-"):
            await task.fork(from_step="say0-")
    assert await notes_sent(sql) == ["begun"] * 3  # one in the record of each task


async def test_one_of_several_callees_is_forked_and_the_others_steps_stand(dsn, calls):
    async def part(ctx, n):
        return await calls.step(ctx, f"say{n}-", once=n != 1)

    async def work(ctx):
        ctx.complete(await asyncio.gather(*(ctx.ask(Part(n=n), to="Child") for n in range(3))))

    async with Bus(dsn, agents=[job(work), child(part)]) as bus:
        task = await settled(bus, bus.start(Go()))
        assert await result(bus, task.fork(from_step="say1-")) == ["say0-1", "say1-2", "say2-1"]


async def test_children_that_completed_are_reused_and_outlast_the_original(dsn, sql, calls):
    async def part(ctx, n):
        return await calls.step(ctx, f"find{n}-", once=True)

    async def work(ctx):
        await calls.step(ctx, "plan")
        ids = [ctx.start(Part(n=n), to="Child") for n in range(2)]
        found = (await ctx.join(ids)).results
        ctx.complete([*(found[each] for each in ids), await calls.step(ctx, "sum"), await ctx.result(ids[0])])

    async with Bus(dsn, agents=[job(work), child(part)]) as bus:
        task = await settled(bus, bus.start(Go(), task_id="t"))
        await sql.skip(1000)
        fork = await task.fork(from_step="sum", task_id="f")
        await prune(await task._db(), timedelta(seconds=500))
        assert await sql.count("tasks WHERE 't' IN (task_id, parent_id)") == 0
        await bus.run_until_idle()
        assert await fork.result(0) == ["find0-1", "find1-1", "sum2", "find0-1"]
        assert await result(bus, fork.fork(from_step="sum")) == ["find0-1", "find1-1", "sum3", "find0-1"]
        with pytest.raises(InvalidInput, match="--repeat find"):
            await fork.fork(from_step="plan")
    assert await sql.count("tasks WHERE parent_id = 'f'") == 2


async def test_a_child_that_was_cancelled_with_the_original_starts_afresh(dsn, sql, calls):
    async def work(ctx):
        id = ctx.start(Part(), to="Child")
        await ctx.flush()
        await calls.step(ctx, "think")
        ctx.complete(await ctx.result(id))

    async with Bus(dsn, agents=[job(work), child(forever)]) as bus:
        task = await settled(bus, bus.start(Go()))
        await settled(bus, task.cancel())
        fork = await settled(bus, task.fork(from_step="think", task_id="f"))
        (id,) = await sql.column("SELECT task_id FROM postbus.tasks WHERE parent_id = 'f'")
        await settled(bus, bus.task(id).signal("never"))
        assert await fork.status() == "completed"


async def test_a_step_that_a_clean_up_may_have_taken_back_is_not_reused(dsn, calls):
    async def work(ctx):
        await calls.step(ctx, "hold")
        try:
            await calls.step(ctx, "use")
            await forever(ctx)
        finally:
            await calls.step(ctx, "release")

    async with Bus(dsn, agents=[job(work)]) as bus:
        task = await settled(bus, bus.start(Go()))
        await settled(bus, task.cancel())
        with pytest.raises(InvalidInput, match=r"cleaned up with 'release'.*--from-step hold"):
            await task.fork(from_step="use")
        await settled(bus, task.fork(from_step="hold"))
    assert calls == {"hold": 2, "use": 2, "release": 1}


async def test_a_queued_signal_and_a_delayed_message_come_to_the_fork_too(dsn, sql, calls):
    async def work(ctx):
        ctx.publish(Part(), delay=600)
        await ctx.flush()
        await ctx.wait_for("first")
        await calls.step(ctx, "think")
        ctx.complete(await ctx.wait_for("second"))

    async with Bus(dsn, agents=[job(work), child(lambda ctx, n: calls.step(ctx, "later"))]) as bus:
        task = await settled(bus, bus.start(Go()))
        await task.signal("second", "queued")
        await settled(bus, task.signal("first"))
        assert await result(bus, task.fork(from_step="think")) == "queued"
        assert calls["later"] == 0
        await settled(bus, sql.skip(600))
    assert calls == {"think": 2, "later": 2}


async def test_a_child_whose_id_is_fixed_refuses_a_fork(dsn):
    async def work(ctx):
        ctx.start(Part(), to="Child", task_id="only")

    async with Bus(dsn, agents=[job(work), child(forever)]) as bus:
        task = await settled(bus, bus.start(Go(), task_id="t"))
        with pytest.raises(InvalidInput, match="chose the id 'only'"):
            await task.fork()


async def test_an_approval_is_reused_only_for_the_same_message_and_work(dsn, sql, calls):
    async def work(ctx):
        await calls.step(ctx, "draft")
        await ctx.approve("Send it?")
        ctx.complete(await calls.step(ctx, "send"))

    async with Bus(dsn, agents=[job(work)]) as bus:
        task = await settled(bus, bus.start(Go()))
        await settled(bus, task.signal(await sql.value("SELECT awaits FROM postbus.steps WHERE kind = 'signal'"), True))
        assert await result(bus, task.fork(from_step="send")) == "send2"
        for options in ({"from_step": "draft"}, {"from_step": "send", "message": Go(n=1)}):
            assert await (await settled(bus, task.fork(**options))).status() == "waiting"
    assert calls == {"draft": 2, "send": 2}


@pytest.mark.parametrize("end", ["completed", "cancelled", "failed"])
async def test_a_fork_neither_rests_on_nor_undoes_what_the_original_must_undo(dsn, calls, end):
    seen = []

    async def work(ctx):
        for what in ("reserve", "charge"):
            await calls.step(ctx, what, undo=Undo(what=f"{what} {ctx.task_id}"))
        if ctx.task_id == "t" and end == "failed":
            raise Reject("broken")
        ctx.complete() if ctx.task_id == "t" and end == "completed" else await forever(ctx)

    async with Bus(dsn, agents=[job(work), witness(seen)]) as bus:
        task = await settled(bus, bus.start(Go(), task_id="t"))
        if end == "cancelled":
            await settled(bus, task.cancel())
        if end != "completed":
            with pytest.raises(InvalidInput, match=r"undone.*postbus fork t --from-step reserve"):
                await task.fork(from_step="charge")
        seen.clear()
        fork = await settled(bus, task.fork(from_step="charge" if end == "completed" else "reserve", task_id="f"))
        await settled(bus, fork.cancel())
    assert seen[1:] == ["charge f", "reserve f"][: 1 if end == "completed" else 2]
