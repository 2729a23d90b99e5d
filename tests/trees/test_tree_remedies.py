"""Each command that `explain` offers for a tree works as printed, and `discard` gives up no undo unasked."""

import shlex
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import pytest
from pydantic import BaseModel

from postbus import Agent, Bus, Reject, handler
from postbus.recovery.replay.discard import discard
from tests.support import connected, create_database, drop_database
from tests.support.cli import Cli
from tests.support.forking import Calls, settled
from tests.support.jobs import Go, Note, job
from tests.support.trees import Undo, child, forever, start_parts, witness


class Address(BaseModel):
    text: str = ""


class Tree:
    """The task t waits for its child c0, which runs `part`."""

    def __init__(self, part):
        self.part, self.calls, self.is_broken = part, Calls(), True

    def check(self, *_):
        if self.is_broken:
            raise Reject("The line is busy.")

    @asynccontextmanager
    async def bus(self, dsn):
        async def work(ctx):
            await ctx.join(start_parts(ctx, 1))
            await forever(ctx)

        async def on_undo(ctx, what):
            self.check()

        class Book(Agent[Address]):
            @handler
            async def on_note(_, message: Note, ctx):
                await self.calls.step(ctx, "enter", once=message.text == "once")
                if message.text != "new":
                    self.check()

        agents = [job(work), child(lambda ctx, n: self.part(self, ctx)), witness([], on_undo), Book]
        async with Bus(dsn, agents=agents) as bus:
            yield bus


async def waits(tree, ctx):
    await forever(ctx)


async def has_an_undo(tree, ctx):
    await tree.calls.step(ctx, "charge", undo=Undo(what="refund"))
    await forever(ctx)


async def fails_to_clean_up(tree, ctx):
    try:
        await tree.calls.step(ctx, "rent")
        await forever(ctx)
    finally:
        await ctx.step("give back", tree.check)


async def cleans_up(tree, ctx):
    try:
        await tree.calls.step(ctx, "rent")
        await forever(ctx)
    finally:
        await tree.calls.step(ctx, "give back")


async def is_overtaken(tree, ctx):
    ctx.send(Note(text="old"), to="Book", key="ann")
    await ctx.flush()
    await forever(ctx)


async def lost_an_unsafe_request(tree, ctx):
    await ctx.ask(Note(text="once"), to="Book", key="bob")


async def stop(bus, sql, how):
    task = await settled(bus, bus.start(Go(), task_id="t", deadline=600))
    await settled(bus, bus.publish(Note(text="new"), key="ann"))
    await discard(await task._db(), failed=True, key="bob")
    await settled(bus, task.cancel() if how == "cancel" else sql.skip(700))
    return task


REOPEN = "postbus replay t --deadline 1h"
CLEAN_UP = "postbus replay --message postbus.start:c0 --agent Child"
UNDO = "postbus replay --message postbus.undo:1 --agent Witness"
REPLAYS = {
    (waits, "deadline"): {REOPEN},
    (waits, "cancel"): set(),
    (has_an_undo, "cancel"): {UNDO},
    (has_an_undo, "deadline"): {UNDO},
    (fails_to_clean_up, "cancel"): {CLEAN_UP},
    (fails_to_clean_up, "deadline"): {CLEAN_UP, REOPEN},
    (cleans_up, "deadline"): set(),
    (is_overtaken, "deadline"): {f"{REOPEN} --out-of-order"},
    (lost_an_unsafe_request, "deadline"): set(),
}


@pytest.mark.slow
@pytest.mark.parametrize(("part", "how"), REPLAYS)
async def test_each_command_that_is_offered_for_a_tree_works(dsn, part, how):
    tree = Tree(part)
    async with tree.bus(dsn) as bus, connected(dsn) as sql:
        await stop(bus, sql, how)
    findings = [each for id in ("t", "c0") for each in (await Cli(dsn).json("explain", id))["findings"]]
    commands = {command for each in findings for command in each["commands"]}
    assert {each for each in commands if each.startswith("postbus replay")} == REPLAYS[part, how]

    tree.is_broken = False
    for command in commands:
        if (verb := shlex.split(command)[1]) == "worker":
            continue
        name, copy = await create_database(urlsplit(dsn).path[1:])
        try:
            said = await Cli(copy).follow(command)
            assert not any(word in said for word in ("Nothing to", "not replayed")), command
            if verb == "replay":
                async with tree.bus(copy) as bus, connected(copy) as sql:
                    await bus.run_until_idle()
                    assert await sql.count("dead_letters") == 0, command
        finally:
            await drop_database(name)


async def test_a_handler_that_has_cleaned_up_is_offered_no_replay_that_would_stop_or_pass_over_that(dsn, sql):
    async with Tree(cleans_up).bus(dsn) as bus:
        task = await stop(bus, sql, "deadline")
        assert "has cleaned up with 'give back'" in (await task.explain()).findings[0].text
        assert not any(
            "cleaned" in each for each in (await task.replay(deadline=60, from_step="rent", dry_run=True)).notes
        )
        assert any("has cleaned up with 'give back'" in each for each in (await task.replay(deadline=600)).notes)
        await bus.run_until_idle()
        (finding,) = (await bus.task("c0").explain()).findings
        assert [each.split()[1] for each in finding.commands] == ["discard"]


@pytest.mark.parametrize("named", [["c0"], ["--message", "postbus.undo:1"]])
async def test_an_undo_is_discarded_only_by_name_and_the_preview_says_what_is_given_up(dsn, sql, named):
    cli = Cli(dsn)
    async with Tree(has_an_undo).bus(dsn) as bus:
        await stop(bus, sql, "cancel")
    for bulk in (["--failed"], ["--failed", "--agent", "Witness"], ["t"]):
        assert "Left out: 1 undo" in await cli.ok("discard", *bulk)
    assert """undo of task 'c0', so what its step did stays done: Undo {"what":""" in await cli.ok(
        "discard", *named, "--dry-run"
    )
    assert await sql.count("dead_letters") == 1
    await cli.ok("discard", *named)
    assert await sql.count("dead_letters") == 0
