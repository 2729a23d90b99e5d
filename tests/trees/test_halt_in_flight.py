"""What is under way or about to begin when a halt comes: steps that a clean-up could overtake, and fallbacks."""

import asyncio
import threading
from functools import partial

import pytest

from postbus import Bus
from postbus._engine import cancelling
from postbus._engine.retrace.blocks import Block
from postbus._engine.retrace.whereabouts import Whereabouts
from tests.support import running, until
from tests.support.jobs import Go, dead_letter, job
from tests.support.trees import Undo, forever, witness


async def cancel_and_let_it_be_heard(task, contexts):
    await task.cancel()
    journal = contexts[-1]._run.journal
    await until(lambda: journal.halt and journal.halt.is_due)
    await asyncio.sleep(0.15)  # in which a wrong cancellation would come


@pytest.mark.parametrize("beside_a_wait", [False, True])
@pytest.mark.parametrize("kind", ["def", "to_thread", "async"])
async def test_neither_undo_nor_finally_overtakes_a_step(dsn, sql, monkeypatch, kind, beside_a_wait):
    monkeypatch.setattr(cancelling, "LEEWAY", 30 if kind == "async" else 0)
    did, began, may_land = [], [], threading.Event()

    def charge(ctx):
        began.append(ctx)
        may_land.wait(30)
        did.append("charged")
        return 7

    async def in_a_thread(ctx):
        return await asyncio.to_thread(charge, ctx)

    async def request(ctx):
        return await asyncio.get_running_loop().run_in_executor(None, charge, ctx)

    async def work(ctx):
        function = {"def": lambda: charge(ctx), "to_thread": in_a_thread, "async": request}[kind]

        async def call():
            return await function(ctx)

        try:
            step = ctx.step("charge", function if kind == "def" else call, undo=Undo(what="refund"))
            await (asyncio.gather(step, forever(ctx)) if beside_a_wait else step)
            await ctx.step("ship", lambda: did.append("shipped"))
        finally:
            await ctx.step("back", lambda: did.append("back"))

    async def on_undo(ctx, what):
        did.append((ctx.undoing.status, ctx.undoing.result))

    async with Bus(dsn, agents=[job(work), witness(seen := [], on_undo)]) as bus, running(bus):
        task = await bus.start(Go())
        await until(lambda: began)
        await cancel_and_let_it_be_heard(task, began)
        may_land.set()
        await until(lambda: "refund" in seen)
    assert did == ["charged", "back", ("done", 7)]


@pytest.mark.parametrize("is_guarded", [False, True])
async def test_a_thread_that_outlasts_the_grace_period_is_reported(dsn, sql, monkeypatch, caplog, is_guarded):
    monkeypatch.setattr(cancelling, "GRACE", 0.2)
    did, may_end = [], threading.Event()

    async def bare(ctx):
        await ctx.step("slow", lambda: (did.append("began"), may_end.wait(30))[1])

    async def guarded(ctx):
        try:
            await bare(ctx)
        finally:
            await ctx.step("back", lambda: did.append("back"))

    text = "step 'slow' was still running in its thread"
    async with Bus(dsn, agents=[job(guarded if is_guarded else bare)]) as bus, running(bus):
        task = await bus.start(Go())
        await until(lambda: did)
        await task.cancel()
        if is_guarded:
            assert text in (await dead_letter(sql))["error"]
            assert did == ["began"]
            monkeypatch.setattr(cancelling, "GRACE", 30)
            await task.replay()
        await sql.until_count("withdrawn", 1)
    may_end.set()
    assert (did, text in caplog.text) == ((["began", "back"], False) if is_guarded else (["began"], True))


async def test_a_result_that_is_slow_to_be_stored_reaches_the_handler(dsn, sql, monkeypatch):
    monkeypatch.setattr(cancelling, "PATIENCE", 0.05)
    storing, may_store, given_back = [], asyncio.Event(), []

    async def work(ctx):
        async def send_after_an_outage(send, write):
            storing.append(ctx)
            await may_store.wait()
            return await send(write)

        ctx._run.journal.send = partial(send_after_an_outage, ctx._run.journal.send)
        await ctx.step("rent", int)
        try:
            await forever(ctx)
        finally:
            await ctx.step("back", lambda: given_back.append(1))

    async with Bus(dsn, agents=[job(work)]) as bus, running(bus):
        task = await bus.start(Go())
        await until(lambda: storing)
        await cancel_and_let_it_be_heard(task, storing)
        may_store.set()
        await sql.until_count("pending", 0)
    assert given_back == [1]


async def test_which_except_blocks_clean_up():
    found = {}

    async def at(name):
        found[name] = Whereabouts(asyncio.current_task()).own_block

    async def items():
        yield 1

    async def blocks(error):
        try:
            raise error
        except KeyError as caught:
            async for _ in items():
                await at("goes on")
            if caught.args:
                return
            try:
                await at("raises")
            except OSError:
                await at("never")
            raise
        except (OSError, BaseException):
            await at("would catch a cancellation")

    await blocks(OSError())
    with pytest.raises(KeyError):
        await blocks(KeyError())
    try:
        raise OSError
    except* KeyError:
        raise
    except* OSError:
        await at("goes on after a group")
    assert found == {
        "goes on": Block.NONE,
        "raises": Block.EXCEPT,
        "would catch a cancellation": Block.EXCEPT,
        "goes on after a group": Block.NONE,
    }
