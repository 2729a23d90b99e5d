"""Forks, rebuilds and imports write without a claim, and must bring nothing back that an erase deletes."""

import pytest

from postbus import Agent, Bus, Conflict, Context, NotFound, PostbusError, handler
from postbus.recovery.erase import stopping
from postbus.recovery.fork import forks
from postbus.recovery.rebuild import instances
from tests.recovery.test_rebuild import rebuilt_with
from tests.support.jobs import Go, Note, job
from tests.support.tenant_data import tables_with

GONE = "zq-acme"
BAR = "INSERT INTO postbus._erasures (tenant, counts) VALUES ($1, '{}')"


class Counting(Agent[Go]):
    @handler
    async def on_note(self, message: Note, ctx: Context) -> None:
        self.state = Go(n=1)


@pytest.mark.parametrize("from_step", [None, "second"])
@pytest.mark.parametrize("has_finished", [True, False])
async def test_a_fork_that_read_its_original_before_an_erase_is_refused(from_step, has_finished, dsn, sql, monkeypatch):
    async def work(ctx):
        await ctx.step("first", lambda: GONE)
        ctx.complete(await ctx.step("second", lambda: GONE))

    async def erase_meanwhile(*_):
        await (bus.erase(tenant=GONE) if has_finished else sql.execute(BAR, GONE))
        return {}

    async with Bus(dsn, agents=[job(work)]) as bus:
        task = await bus.start(Go(), tenant=GONE)
        await bus.run_until_idle()
        monkeypatch.setattr(forks, "states_at", erase_meanwhile)
        with pytest.raises(NotFound if has_finished else Conflict, match="erased"):
            await task.fork(from_step=from_step)
    assert await sql.count("tasks") == (0 if has_finished else 1)


async def test_an_import_is_refused_during_an_erase(dsn, sql):
    async with Bus(dsn, agents=[Counting]) as bus:
        await sql.execute(BAR, GONE)
        with pytest.raises(Conflict, match="being erased"):
            await bus.import_state(Counting, {"k": {"n": 1}}, tenant=GONE)
    assert await sql.count("agent_states") == 0


async def test_an_erase_waits_for_an_import_that_began_before_it(dsn, sql, monkeypatch):
    async with Bus(dsn, agents=[Counting]) as bus:
        await bus.publish(Note(text=""), tenant=GONE)
        async with sql.connection.transaction():
            await sql.execute("SELECT postbus._replace_states('Counting', $1, '{k}', ARRAY['{}'], NULL)", GONE)
            with monkeypatch.context() as patch, pytest.raises(PostbusError, match="open transaction"):
                patch.setattr(stopping, "PATIENCE", 0.1)
                await bus.erase(tenant=GONE)
        assert (await bus.erase(tenant=GONE)).states == 1
    assert await tables_with(sql, GONE) == set()


async def test_a_rebuild_that_read_the_history_before_an_erase_stores_no_state(dsn, sql, monkeypatch):
    catch_up = instances._Derivation._catch_up

    async def erase_meanwhile(self, fetch):
        await catch_up(self, fetch)
        monkeypatch.undo()
        await bus.erase(tenant=GONE)

    async with Bus(dsn, agents=[Counting]) as bus:
        await bus.publish(Note(text=""), key="k", tenant=GONE)
        await bus.run_until_idle()
        monkeypatch.setattr(instances._Derivation, "_catch_up", erase_meanwhile)
        assert "pruned" in (await rebuilt_with(dsn, Counting)).refusal
    assert await tables_with(sql, GONE) == set()
