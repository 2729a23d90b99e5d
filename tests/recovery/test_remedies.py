"""Each remedy that a stop names is carried out, through the command that `explain` gives for it."""

import asyncio

import pytest

from postbus import Agent, AskFailed, Context, Reject, Retry, handler
from tests.support.cli import cli_fixture  # noqa: F401
from tests.support.jobs import Go, Note, notes_sent
from tests.support.shop import Ask, Shop


@pytest.fixture
def shop(dsn):
    return Shop(dsn)


async def remedy(cli, option, kind="diverged", **blanks):
    """Runs the suggested command with that option, or with none the plain replay. Returns the finding's text."""
    (finding,) = [each for each in (await cli.json("explain", "t"))["findings"] if each["kind"] == kind][-1:]
    plain = [each for each in finding["commands"] if "replay" in each and "step" not in each.replace("--error", "")]
    command = next(each for each in finding["commands"] if option in each) if option else plain[0]
    await cli.follow(command, **blanks)
    return finding["text"]


def then_wait(begin):
    async def code(ctx):
        result = await begin(ctx)
        await ctx.wait_for("go")
        ctx.complete(result)

    return code


def step(name, what, function="do", **options):
    return lambda shop, ctx: ctx.step(name, getattr(shop, function), what, **options)


def ask(n, **options):
    return lambda shop, ctx: ctx.ask(Ask(n=n), to="Clerk", **options)


def flush(text):
    async def begin(shop, ctx):
        ctx.publish(Note(text=text))
        await ctx.flush()

    return begin


async def nothing(shop, ctx):
    return None


async def stopped(shop, before, after, version):
    await shop.start(then_wait(lambda ctx: before(shop, ctx)))
    code = then_wait(lambda ctx: after(shop, ctx))
    assert await shop.work(code, version, signal="go") == "failed"
    return code


KEEP, FROM = "--keep-steps", "--from-step"
SLOW = pytest.mark.slow  # a handler that has asked lingers for a second
STOPS = {
    "other arguments, kept": (step("a", 1), step("a", 2), "one", KEEP, "did 1", [1]),
    "other arguments, afresh": (step("a's", 1), step("a's", 2), "one", FROM, "did 2", [1, 2]),
    "other kind, afresh": (step("a", 1), ask(2, name="a"), "two", FROM, 20, [1, "ask 2"]),
    "other path": (step("a", 1), step("b", 2), "one", KEEP, "did 2", [1, 2]),
    "other request, kept": pytest.param(ask(1), ask(2), "one", KEEP, 10, ["ask 1"], marks=SLOW),
    "other request, afresh": pytest.param(ask(1), ask(2), "one", FROM, 20, ["ask 1", "ask 2"], marks=SLOW),
    "renamed, but new": (step("a", 1), step("b", 2), "two", KEEP, "did 2", [1, 2]),
    "found renamed later": (step("a", 1), step("b", 2, "other"), "two", KEEP, "did 2", [1, 2]),
    "left out": (step("a", 1), nothing, "one", KEEP, None, [1]),
}


@pytest.mark.parametrize(("before", "after", "version", "option", "result", "calls"), STOPS.values(), ids=STOPS)
async def test_a_replay_mends_the_stop(shop, cli, before, after, version, option, result, calls):
    code = await stopped(shop, before, after, version)
    await remedy(cli, option)
    assert await shop.work(code, version, signal="go") == result
    assert shop.calls == calls


@pytest.mark.parametrize(("option", "sent"), [(KEEP, ["old"]), (FROM, ["new", "old"])])
async def test_a_replay_mends_a_flush_with_other_messages(shop, cli, sql, option, sent):
    code = await stopped(shop, flush("old"), flush("new"), "one")
    await remedy(cli, option)
    assert await shop.work(code, signal="go") is None
    assert await notes_sent(sql) == sent


async def test_a_plain_replay_stops_again_and_says_so(shop, cli):
    code = await stopped(shop, step("a", 1), step("a", 2), "one")
    note, *_ = (await cli.json("replay", "t"))["notes"]
    assert await shop.work(code) == "failed"
    await cli.follow(note.splitlines()[1])
    assert await shop.work(code) == "did 1"


@pytest.mark.slow
async def test_a_plain_replay_does_not_let_a_handler_leave_an_open_ask(shop, cli):
    async def asks(ctx):
        await asyncio.gather(ctx.ask(Ask(n=1), to="Nobody"), ctx.wait_for("go"))

    async def strays(ctx):
        await asyncio.gather(ctx.step("a", shop.do, 1), ctx.wait_for("go"))

    await shop.start(asks)
    assert await shop.work(strays, signal="go") == "failed"
    calls = list(shop.calls)
    await cli.ok("replay", "t")
    assert (await shop.work(strays), shop.calls) == ("failed", calls)


async def test_was_mends_a_rename(shop, cli):
    await stopped(shop, step("a", 1), step("b", 1), "two")
    assert "add was='a'" in await remedy(cli, None)
    assert await shop.work(then_wait(lambda ctx: step("b", 1, was="a")(shop, ctx)), "three") == "did 1"
    assert shop.calls == [1]


@pytest.mark.slow
async def test_another_name_mends_another_kind(shop, cli):
    await stopped(shop, step("a", 1), ask(2, name="a"), "two")
    assert "another name and replay with --keep-steps" in await remedy(cli, KEEP)
    assert await shop.work(then_wait(lambda ctx: ask(2, name="b")(shop, ctx)), "three") == 20


@pytest.mark.slow
async def test_a_name_mends_an_ask_that_took_anothers_reply(shop, cli):
    def both(**options):
        async def begin(shop, ctx):
            return [await ask(2, **options)(shop, ctx), await ask(1)(shop, ctx)]

        return begin

    await stopped(shop, ask(1), both(), "two")
    assert "Pass name=" in await remedy(cli, KEEP)
    assert await shop.work(then_wait(lambda ctx: both(name="new")(shop, ctx)), "three") == [20, 10]
    assert shop.calls == ["ask 1", "ask 2"]


@pytest.mark.slow
async def test_one_command_mends_all_that_strayed_alike(shop, cli, sql):
    async with shop.bus(then_wait(lambda ctx: step("a", 1)(shop, ctx))) as bus:
        await bus.start(Go(), task_id="t")
        await bus.publish(Go(), task_id="t")
        await bus.run_until_idle()
        await bus.task("t").signal("go", None)
    code = then_wait(lambda ctx: step("a", 2)(shop, ctx))
    await sql.execute("UPDATE postbus._deliveries SET state = 'ready', run_at = now()")
    await shop.work(code)
    assert "1 more alike" in await remedy(cli, KEEP)
    await shop.work(code, signal="go")
    assert await sql.count("handled") == 2


def reporting(shop, **options):
    """Goes on to a step after the error, which is therefore stored."""

    async def code(ctx):
        try:
            result = await ctx.step("pay", shop.do, "pay", **options)
        except ConnectionError:
            await ctx.step("report", shop.other, "report")
            raise
        await ctx.step("ship", shop.other, "ship")
        ctx.complete(result)

    return code


async def say_that_the_report_took_nothing_back(shop, cli, code):
    """For all the engine knows, it was a refund."""
    assert await shop.work(code) == "failed"
    assert "--repeat 'report'" in await cli.ok("explain", "t")
    await cli.ok("replay", "t", "--repeat", "report")


async def test_a_stored_error_is_met_again_until_its_step_is_dropped(shop, cli):
    shop.broken.add("pay")
    await shop.start(code := reporting(shop))
    shop.broken.clear()

    assert "--from-step pay" in await cli.ok("replay", "t")
    assert await shop.work(code) == "failed"
    await remedy(cli, FROM, "dead_letter")
    assert await shop.work(code) == "did pay"
    assert shop.calls == ["pay", "report", "pay", "ship"]


@pytest.mark.parametrize(
    ("option", "result", "repeats"), [("--result", "paid", []), ("--not-done", "did pay", ["pay"])]
)
async def test_settling_replaces_the_stored_error_of_an_unsafe_step(shop, cli, sql, option, result, repeats):
    shop.broken.add("pay")
    await shop.start(code := reporting(shop, once=True))
    shop.broken.clear()

    await remedy(cli, option, "outcome_unknown", JSON='"paid"')
    if option == "--result":
        await say_that_the_report_took_nothing_back(shop, cli, code)
    assert await shop.work(code) == result
    assert shop.calls == ["pay", "report", *repeats, "ship"]
    assert await sql.count("steps WHERE error IS NOT NULL") == 0


async def test_settling_reaches_through_the_step_that_failed_with_it(shop, cli):
    async def code(ctx):
        async def order() -> str:
            return await ctx.step("pay", shop.do, "pay", once=True)

        try:
            ctx.complete(await ctx.step("order", order))
        except ConnectionError:
            await ctx.step("report", shop.other, "report")
            raise

    shop.broken.add("pay")
    await shop.start(code)
    await remedy(cli, "--result", "outcome_unknown", JSON='"paid"')
    await say_that_the_report_took_nothing_back(shop, cli, code)
    assert await shop.work(code) == "paid"


async def test_an_unsafe_step_whose_error_was_caught_hides_no_other_failure(shop, cli):
    async def code(ctx):
        try:
            await ctx.step("pay", shop.do, "pay", once=True)
        except ConnectionError:
            await ctx.step("invoice", shop.other, "invoice")
        raise Reject("a bug")

    shop.broken.add("pay")
    await shop.start(code)
    assert [each["kind"] for each in (await cli.json("explain", "t"))["findings"]] == ["dead_letter"]


async def test_from_step_goes_by_the_order_seen_and_takes_the_steps_within(shop, cli):
    async def code(ctx):
        async def outer() -> list[str]:
            return [await ctx.step(name, shop.do, name) for name in ("in 1", "in 2")]

        await ctx.step("first", shop.do, "first")
        ctx.now()
        await ctx.step("outer", outer)
        await ctx.step("last", shop.do, "last")
        raise Reject("a bug")

    await shop.start(code)
    for name, again in {"outer": ["in 1", "in 2", "last"], "in 2": ["in 2", "last"]}.items():
        shop.calls.clear()
        (rerun,) = (await cli.json("replay", "t", FROM, name))["deliveries"]
        await shop.work(code)
        assert shop.calls == again
    assert (rerun["reused_steps"], rerun["dropped_steps"]) == (["first", "in 1"], ["in 2", "outer", "last"])


async def test_from_step_keeps_what_another_branch_finished_first(shop, cli):
    async def code(ctx):
        await asyncio.gather(ctx.wait_for("go"), ctx.step("beside", shop.do, "beside"))
        await ctx.step("after", shop.do, "after")
        raise Reject("a bug")

    await shop.start(code)
    await shop.work(code, signal="go")
    (rerun,) = (await cli.json("replay", "t", FROM, "signal:go#1"))["deliveries"]
    assert (rerun["reused_steps"], rerun["dropped_steps"]) == (["beside"], ["signal:go#1", "after"])


async def test_an_unsafe_step_that_from_step_keeps_binds_no_run(shop, cli):
    async def code(ctx):
        await ctx.step("quote", shop.do, "quote")
        if shop.calls == ["quote"]:
            await ctx.step("pay", shop.other, "pay", once=True)
            raise Reject("a bug")
        ctx.complete(await ctx.step("decline", shop.other, "decline"))

    await shop.start(code)
    await cli.ok("replay", "t", FROM, "quote")
    assert await shop.work(code) == "did decline"


async def test_from_step_goes_by_position_among_the_last_releases_entries(shop, cli, sql):
    async def code(ctx):
        for name in ("first", "quote", "pay", "last"):
            await ctx.step(name, shop.do, name, once=name == "pay")
        raise Reject("a bug")

    await shop.start(code)
    await sql.execute(
        "UPDATE postbus._steps SET version = NULL, seen = NULL, follows = NULL, fork = NULL, subject = NULL"
    )
    await cli.ok("replay", "t", FROM, "quote")
    await shop.work(code)
    assert shop.calls[4:] == ["quote", "last"]
    assert await sql.value("SELECT error FROM postbus.dead_letters") == "Reject: a bug"


async def test_a_stored_result_that_no_longer_fits_is_run_afresh(shop, cli):
    code = await stopped(shop, step("a", 1), lambda shop, ctx: ctx.step("a", int, "2", returns=int), "two")
    await remedy(cli, FROM, "dead_letter")
    assert await shop.work(code, "two", signal="go") == 2


async def test_from_step_within_a_finished_unsafe_step_is_refused(shop, cli):
    async def code(ctx):
        async def pay() -> str:
            return await ctx.step("inner", shop.do, "inner")

        await ctx.step("pay", pay, once=True)
        raise Reject("a bug")

    await shop.start(code)
    assert "--repeat pay" in await cli.fails("replay", "t", FROM, "inner")
    assert (await cli.json("replay", "t", "--repeat", "pay"))["deliveries"][0]["dropped_steps"] == ["pay", "inner"]


async def test_a_replay_gives_a_step_all_its_attempts_again(shop, cli):
    class Job(Agent):
        @handler(retry=Retry(attempts=1))
        async def on_go(self, message: Go, ctx: Context):
            await ctx.step("call", shop.do, "call", retry=Retry(attempts=3, delay=0.001))

    shop.broken.add("call")
    await shop.start(Job)
    assert (await cli.ok("show", "t")).count("! an attempt of call failed") == 2
    assert (await cli.json("replay", "t"))["deliveries"][0]["reused_steps"] == []
    await shop.work(Job)
    assert len(shop.calls) == 6


@pytest.mark.parametrize("is_discarded", [False, True])
async def test_the_failure_of_an_ask_stands_if_the_handler_went_on(shop, cli, is_discarded):
    async def code(ctx):
        try:
            result = await ctx.ask(Ask(n=1), to="Clerk")
        except AskFailed:
            result = await ctx.step("fallback", shop.do, "fallback")
        if "bug" in shop.broken:
            raise Reject("a bug")
        ctx.complete(result)

    shop.broken |= {"ask 1", "bug"}
    await shop.start(code)
    shop.broken.clear()
    if is_discarded:
        await cli.ok("discard", "t", "--agent", "Clerk")
    await cli.ok("replay", "t")
    assert await shop.work(code) == "did fallback"


async def test_a_failed_ask_that_stands_is_named_with_its_remedy(shop, cli):
    async def code(ctx):
        try:
            ctx.complete(await ctx.ask(Ask(n=1), to="Clerk"))
        except AskFailed:
            await ctx.step("report", shop.do, "report")
            raise

    shop.broken.add("ask 1")
    await shop.start(code)
    shop.broken.clear()
    await remedy(cli, FROM, "dead_letter")
    assert await shop.work(code) == 10


async def test_failed_asks_side_by_side_are_all_renewed_even_at_the_second_try(shop, cli):
    async def code(ctx):
        ctx.complete(await asyncio.gather(*(ctx.ask(Ask(n=n), to="Clerk") for n in (1, 2, 3))))

    shop.broken |= {"ask 1", "ask 3"}
    await shop.start(code)
    await cli.ok("replay", "t", "--agent", "Job")
    assert await shop.work(code) == "failed"
    shop.broken.clear()
    await cli.ok("replay", "t")
    assert await shop.work(code) == [10, 20, 30]
