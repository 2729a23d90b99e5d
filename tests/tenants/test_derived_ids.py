"""An id that the bus derives may be another tenant's too. That is an error, never a silent drop."""

from datetime import UTC, datetime

import pytest

from postbus import Bus, Schedule
from tests.support.jobs import Go, job


@pytest.mark.parametrize("start", [False, True])
@pytest.mark.parametrize("tenant", [None, "own"])
async def test_a_tick_whose_id_another_tenant_has_is_reported(start, tenant, dsn, sql, caplog):
    async def work(ctx):
        pass

    schedule = Schedule("yearly", "0 0 1 7 *", Go(), start=start, tenant=tenant)
    async with Bus(dsn, agents=[job(work)], schedules=[schedule]) as bus:
        now = datetime.now(UTC)
        id = f"yearly@{now.year + (now.month >= 7)}-07-01T00:00:00Z"
        await (bus.start(Go(), task_id=id, tenant="other") if start else bus.publish(Go(), id=id, tenant="other"))
        await sql.skip(await sql.value("SELECT extract(epoch FROM $1::text::timestamptz - now())::int + 60", id[7:]))
        await bus.run_until_idle()
    assert f"{id}' is in use with another tenant" in caplog.text
