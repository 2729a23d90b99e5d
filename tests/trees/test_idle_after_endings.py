"""An ending goes from handler to sweeper and back many times, and run_until_idle waits for all of it."""

from postbus import Bus
from postbus.recovery.sweep.sweeper import Sweeper
from tests.support.trees import witness


async def test_a_chore_that_appears_just_after_the_last_look_for_chores_is_done(dsn, sql, monkeypatch):
    finish_chores, planted = Sweeper.finish_chores, []

    async def finish_and_plant(self, *, rest=0):
        if rest:  # the sweeper's own loop, which would hide the fault if it came in time
            return False
        had_any = await finish_chores(self)
        if not had_any and not planted:
            planted.append(await sql.execute("INSERT INTO postbus._stall_checks (task_id) VALUES ('ending')"))
        return had_any

    monkeypatch.setattr(Sweeper, "finish_chores", finish_and_plant)
    async with Bus(dsn, agents=[witness([])]) as bus:
        await bus.run_until_idle()
    assert planted
    assert await sql.count("_stall_checks") == 0
