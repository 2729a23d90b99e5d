"""An answer goes to one wait, fits its type, and is on record."""

import asyncio
import getpass
from datetime import date
from typing import Annotated

import pytest
from pydantic import BeforeValidator

from postbus import Approval, Bus, InvalidInput, NotFound, PostbusError, TooLate
from tests.support import connected, running, until
from tests.support.jobs import Go, dead_letter, job, until_suspended
from tests.support.questions import Invoices, Payer, Quote, open_wait, paid

BLOCKED = "SELECT count(*) >= $1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"


async def quoting(ctx):
    ctx.complete(await ctx.wait_for("quote", returns=Quote, prompt="What does it cost?", timeout=3600))


async def refunding(ctx):
    approval = await ctx.approve("Refund?", details={"amount": 10**20, "on": date(2040, 1, 2)}, timeout=3600)
    ctx.complete([bool(approval), approval.reason, approval.by])


async def asking(bus, **options):
    task = await bus.start(Go(), task_id="job", **options)
    await bus.run_until_idle()
    return task


async def signal_finding(task):
    (finding,) = [each for each in (await task.explain()).findings if each.kind == "signal"]
    return finding


async def outcome(bus, task):
    await bus.run_until_idle()
    return await task.result(5)


async def test_of_three_waits_on_one_name_the_answered_one_goes_on(dsn, sql):
    async with Bus(dsn, agents=[Payer]) as bus:
        await bus.start(Invoices(amounts=[10, 500, 99_000]))
        await bus.run_until_idle()
        await bus.answer(await open_wait(sql, "Pay 500?"), True)
        await bus.answer(await open_wait(sql, "Pay 10?"), False)
        await bus.run_until_idle()
    assert await paid(sql) == [500]
    assert await sql.rows("SELECT name, prompt, schema FROM postbus.waits") == [
        ("ok", "Pay 99000?", {"type": "boolean"})
    ]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (True, [True, None]),
        (False, [False, None]),
        ({"approved": True}, [True, None]),
        ({"approved": False, "reason": "Too much"}, [False, "Too much"]),
    ],
)
async def test_an_approval_is_true_only_if_approved(dsn, sql, value, expected):
    async with Bus(dsn, agents=[job(refunding)]) as bus:
        task = await asking(bus)
        assert await sql.value("SELECT details FROM postbus.waits") == {"amount": 10**20, "on": "2040-01-02"}
        await bus.answer(await open_wait(sql), value, by="ann")
        assert await outcome(bus, task) == [*expected, "ann"]


async def test_a_time_out_is_a_refusal_and_a_late_answer_is_refused(dsn, sql):
    async with Bus(dsn, agents=[job(refunding)]) as bus:
        task = await asking(bus)
        wait_id = await open_wait(sql)
        await sql.skip(3601)
        assert await sql.count("waits") == 0
        with pytest.raises(TooLate, match="its time ran out"):
            await bus.answer(wait_id, True)
        assert await outcome(bus, task) == [False, "Nobody answered in time.", None]
    assert await sql.count("audit") == 0


async def test_an_answer_given_in_time_counts_though_no_worker_ran_until_after_the_time_out(dsn, sql):
    async with Bus(dsn, agents=[job(refunding)]) as bus:
        task = await asking(bus)
        await bus.answer(await open_wait(sql), True)
        await sql.skip(3601)
        assert await outcome(bus, task) == [True, None, getpass.getuser()]


async def test_a_plain_def_handler_asks_too(dsn, sql):
    def work(ctx):
        ctx.complete(ctx.blocking.approve("Go?") == Approval(True, None, "ann"))

    async with Bus(dsn, agents=[job(work)]) as bus:
        task = await asking(bus)
        await bus.answer(await open_wait(sql, "Go?"), True, by="ann")
        assert await outcome(bus, task) is True


async def test_what_does_not_fit_is_refused_and_the_wait_stays_open(dsn, sql):
    async with Bus(dsn, agents=[job(quoting)]) as bus:
        task = await asking(bus)
        wait_id = await open_wait(sql)
        for value, fault in [
            (None, "not of type 'object'"),
            ({"totl": 5}, "'total' is a required"),
            ({"total": 5, "rsuh": True}, "'rsuh' was unexpected"),
            ({"total": "five"}, "field 'total'"),
        ]:
            with pytest.raises(InvalidInput, match=f'{fault}.*Quote {{"total": integer, "rush"\\?: boolean}}'):
                await bus.answer(wait_id, value)
        await bus.answer(wait_id, Quote(total=5))
        assert await outcome(bus, task) == {"total": 5, "rush": False}


@pytest.mark.parametrize("value", ["yes", "false", 1, None, {}, {"aproved": True}, {"approved": "no"}])
async def test_nothing_else_passes_for_a_decision(dsn, sql, value):
    async with Bus(dsn, agents=[job(refunding)]) as bus:
        task = await asking(bus)
        with pytest.raises(InvalidInput, match="does not fit"):
            await bus.answer(wait_id := await open_wait(sql), value)
        await task.signal(await sql.value("SELECT name FROM postbus.waits"), value)
        await bus.run_until_idle()
        assert (await task.status(), await open_wait(sql)) == ("waiting", wait_id)


async def test_an_answer_that_only_a_validator_refuses_is_set_aside_and_may_be_given_again(dsn, sql):
    async with Bus(dsn, agents=[job(quoting)]) as bus:
        task = await asking(bus)
        await bus.answer(wait_id := await open_wait(sql), {"total": 7})
        await bus.run_until_idle()
        finding = await signal_finding(task)
        assert "set aside" in finding.text
        assert "multiple of 5" in finding.text
        await bus.answer(wait_id, {"total": 10})
        assert await outcome(bus, task) == {"total": 10, "rush": False}
    assert await sql.column("SELECT details ? 'set_aside' FROM postbus.audit ORDER BY at") == [True, False]


@pytest.mark.parametrize("is_early", [True, False])
async def test_signals_that_do_not_fit_are_set_aside_and_the_next_counts(dsn, sql, is_early):
    async with Bus(dsn, agents=[job(quoting)]) as bus:
        task = await (bus.start(Go()) if is_early else asking(bus))
        for value in ({"totl": 5}, {"total": 5, "rsuh": True}, '{"total": 5}'):
            await task.signal("quote", value)
        await bus.run_until_idle()
        finding = await signal_finding(task)
        assert (finding.text.count("set aside"), "rsuh" in finding.text) == (3, True)
        await task.signal("quote", {"total": 15, "event": "quoted"})
        assert await outcome(bus, task) == {"total": 15, "rush": False}
    assert await sql.count("failures") == 0


async def test_of_answers_at_once_one_counts_and_the_next_question_waits(dsn, sql):
    async def work(ctx):
        ctx.complete([await ctx.wait_for("number", returns=int, prompt=f"Round {n}?") for n in range(6)])

    async with running(Bus(dsn, agents=[job(work)])) as bus:
        task, accepted = await bus.start(Go()), []
        for round in range(6):
            wait_id = await open_wait(sql, f"Round {round}?")
            ends = await asyncio.gather(*(bus.answer(wait_id, n, by=f"p{n}") for n in range(4)), return_exceptions=True)
            (winner,) = [n for n, end in enumerate(ends) if end is None]
            assert {str(end) for end in ends if end} == {f"Nothing was sent: this wait has been answered by p{winner}."}
            accepted.append(winner)
        assert await task.result(30) == accepted


async def test_the_same_question_in_a_loop_is_asked_each_time(dsn, sql):
    async def work(ctx):
        ctx.complete([bool(await ctx.approve("Once more?")) for _ in range(2)])

    async with Bus(dsn, agents=[job(work)]) as bus:
        task = await asking(bus)
        await bus.answer(first := await open_wait(sql), True)
        await bus.run_until_idle()
        with pytest.raises(PostbusError, match="has been answered"):
            await bus.answer(first, True)
        await bus.answer(await open_wait(sql), False)
        assert await outcome(bus, task) == [True, False]


async def test_questions_asked_at_once_get_their_own_answers(dsn, sql):
    async def work(ctx):
        ctx.complete([bool(each) for each in await asyncio.gather(*(ctx.approve(f"Pay {n}?") for n in range(3)))])

    async with Bus(dsn, agents=[job(work)]) as bus:
        task = await asking(bus)
        for number, value in [(2, True), (0, False), (1, False)]:
            await bus.answer(await open_wait(sql, f"Pay {number}?"), value)
            await bus.run_until_idle()
        assert await task.result(5) == [False, False, True]


async def test_a_signal_to_an_approval_counts_only_for_the_open_question(dsn, sql):
    async def work(ctx):
        ctx.complete([bool(await ctx.approve("Once more?")) for _ in range(2)])

    async with Bus(dsn, agents=[job(work)]) as bus:
        task = await asking(bus)
        name = await sql.value("SELECT name FROM postbus.waits")
        await task.signal(name, True)
        await task.signal(name, True)
        await bus.run_until_idle()
        await bus.answer(await open_wait(sql), False)
        assert await outcome(bus, task) == [True, False]
        with pytest.raises(PostbusError, match="has been answered, or has ended"):
            await task.signal(name, True)


@pytest.mark.parametrize("ending", ["completed", "cancelled", "timed_out"])
async def test_approving_in_a_task_that_has_ended_is_refused(dsn, sql, ending):
    async def work(ctx):
        await ctx.approve("Pay?") if ctx.message_id != "end" else ctx.complete()

    async with Bus(dsn, agents=[job(work)]) as bus:
        task = await asking(bus, deadline=3600)
        wait_id, name = (await sql.rows("SELECT wait_id, name FROM postbus.waits"))[0]
        if ending == "completed":
            await bus.publish(Go(), task_id="job", id="end")
            await bus.run_until_idle()
        else:
            await (task.cancel() if ending == "cancelled" else sql.skip(3601))
        assert await sql.count("waits") == 0
        with pytest.raises(PostbusError, match=f"has ended as {ending}"):
            await bus.answer(wait_id, True)
        with pytest.raises(PostbusError, match="has ended"):
            await task.signal(name, True)


async def test_a_wait_that_lost_its_race_takes_no_answer(dsn, sql):
    async def work(ctx):
        approval = asyncio.ensure_future(ctx.approve("Pay?"))
        await ctx.wait_for("never mind")
        approval.cancel()
        await ctx.wait_for("end")

    async with Bus(dsn, agents=[job(work)]) as bus:
        task = await asking(bus)
        wait_id = await open_wait(sql, "Pay?")
        await task.signal("never mind")
        await bus.run_until_idle()
        with pytest.raises(PostbusError, match="no longer asks"):
            await bus.answer(wait_id, True)


async def test_an_answer_reaches_a_suspended_handler_with_no_more_prompting(dsn, sql):
    async with running(Bus(dsn, agents=[job(refunding)], concurrency=1)) as bus:
        task = await bus.start(Go())
        await until_suspended(sql)
        await bus.answer(await open_wait(sql), True)
        await until(lambda: sql.count("handled"))
        assert (await task.result(5))[0] is True


async def test_bad_ids_and_questions_get_clear_errors(dsn, sql):
    async def work(ctx):
        await ctx.approve({"amount": 5})

    async with Bus(dsn, agents=[job(work)]) as bus:
        for wait_id in ("ok", "1-0123456789", "9" * 30 + "-0123456789"):
            with pytest.raises(NotFound, match="postbus waits"):
                await bus.answer(wait_id, True)
        await asking(bus)
    assert "Put data in details=" in (await dead_letter(sql))["error"]


async def test_answers_signals_and_control_are_on_record(dsn, sql):
    async with Bus(dsn, agents=[job(refunding)]) as bus:
        task = await asking(bus)
        await task.signal("other", 1)
        await task.pause()
        await task.resume()
        await bus.answer(await open_wait(sql), {"approved": False, "reason": "No"}, by="ann")
        await task.cancel()
    me, records = getpass.getuser(), await sql.rows("SELECT actor, action, task_id FROM postbus.audit ORDER BY at")
    actions = [(me, "signalled"), (me, "paused"), (me, "resumed"), ("ann", "answered"), (me, "cancelled")]
    assert records == [(*action, "job") for action in actions]
    shown = await sql.value("SELECT details FROM postbus.audit WHERE action = 'answered'")
    assert (shown["prompt"], shown["details"]["amount"], shown["value"]["reason"]) == ("Refund?", 10**20, "No")


async def test_a_signal_that_makes_a_validator_raise_does_not_block_the_next(dsn):
    async def work(ctx):
        ctx.complete(await ctx.wait_for("iban", returns=Annotated[str, BeforeValidator(str.strip)]))

    async with Bus(dsn, agents=[job(work)]) as bus:
        task = await asking(bus)
        for value in (None, " DE02 "):
            await task.signal("iban", value)
        assert await outcome(bus, task) == "DE02"


async def test_a_signal_in_an_open_transaction_holds_its_question_against_answers_and_the_time_out(dsn, sql):
    async with Bus(dsn, agents=[job(refunding)]) as bus, connected(dsn) as caller:
        task = await asking(bus)
        wait_id, name = (await sql.rows("SELECT wait_id, name FROM postbus.waits"))[0]
        async with caller.connection.transaction():
            await task.signal(name, True, session=caller.connection)
            refusal = asyncio.create_task(bus.answer(wait_id, False))
            await until(lambda: sql.value(BLOCKED, 1))
            await sql.skip(3601)
            ending = asyncio.create_task(outcome(bus, task))
            await until(lambda: sql.value(BLOCKED, 2))
        with pytest.raises(PostbusError, match="has been answered"):
            await refusal
        assert (await ending)[0] is True


async def test_the_record_says_when_an_accepted_answer_was_never_read(dsn, sql):
    async def work(ctx):
        racers = [asyncio.ensure_future(each) for each in (ctx.approve("Pay?"), ctx.sleep(3600))]
        await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
        ctx.complete([racer.cancel() for racer in racers])

    async with Bus(dsn, agents=[job(work)]) as bus:
        task = await asking(bus)
        await sql.skip(3601)
        await bus.answer(await open_wait(sql), True)
        assert await sql.column("SELECT details ->> 'set_aside' FROM postbus.audit") == [None]
        assert await outcome(bus, task) == [True, False]
    assert await sql.column("SELECT details ->> 'set_aside' FROM postbus.audit") == ["Its wait ended without it."]
