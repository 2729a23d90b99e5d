"""A dump taken in mid-job, and restored with the commands of docs/deploy.md, lets every job finish once."""

import asyncio
import re
import shlex

import pytest

from postbus import Agent, Bus, Context, Message, PostbusError, handler
from tests.apps.archive import AGENTS, JURY, Case, Entry, deliberate
from tests.support import running
from tests.support.cli import Cli
from tests.support.deployments import lacking
from tests.support.roles import GRANT_ACCESS, PAGE, deployment_fixture, prepared_deployment_fixture  # noqa: F401


class Invoice(Message):
    pass


class Cashier(Agent):
    def __init__(self, charges, gate):
        self.charges, self.gate = charges, gate

    @handler
    async def on_invoice(self, message: Invoice, ctx: Context):
        await ctx.step("charge", lambda: self.charges.append(ctx.task_id))
        await self.gate.wait()
        ctx.complete("paid")


async def run_documented(deployment, program, url, folder):
    (line,) = re.findall(rf"^{program} .*", PAGE, re.MULTILINE)
    try:
        path = deployment.program(program)
    except PostbusError as error:
        lacking(f"{program}: {error}")
    arguments = [url if word == "$POSTBUS_DSN" else word for word in shlex.split(line)[1:]]
    process = await asyncio.create_subprocess_exec(path, *arguments, cwd=folder, stderr=asyncio.subprocess.PIPE)
    assert ((await process.communicate())[1], process.returncode) == (b"", 0)


@pytest.mark.slow
async def test_jobs_go_on_from_a_dump_taken_while_they_ran(deployment, tmp_path):
    charges, gate = [], asyncio.Event()

    def worker(database):
        def cashier() -> Cashier:
            return Cashier(charges, gate)

        return running(Bus(deployment.url("bus_worker", database), agents=[*AGENTS, *JURY, cashier], drain_timeout=0))

    async with worker("shop") as bus, deployment.sql("bus_reader") as sql:
        await bus.publish(Entry(text="before"), key="k", id="once")
        await bus.publish(Entry(text="delayed"), key="k", delay=86400)
        for script, status in (("ask", "completed"), ("wait", "waiting"), ("die", "failed")):
            await sql.until_status(await bus.start(Case(script=script), task_id=script), status)
        await deliberate(bus, None)
        await bus.start(Invoice(), task_id="running")
        await sql.until_count("steps WHERE name = 'charge' AND status = 'done'", 1)
        await sql.until_count("pending", 4)
        handled = await sql.rows("SELECT * FROM postbus.handled ORDER BY message_id, agent")
        await run_documented(deployment, "pg_dump", deployment.url("bus_reader"), tmp_path)
        await bus.publish(Entry(text="after"), key="k", id="lost")

    await deployment.execute("admin", "CREATE DATABASE restored", "GRANT CREATE ON DATABASE restored TO bus_owner")
    await run_documented(deployment, "pg_restore", deployment.url("bus_owner", "restored"), tmp_path)
    await Cli(deployment.url("bus_owner", "restored")).ok("migrate")
    await deployment.execute("bus_owner", GRANT_ACCESS, database="restored")

    async with deployment.sql("bus_reader", "restored") as sql:
        assert await sql.rows("SELECT * FROM postbus.handled ORDER BY message_id, agent") == handled
        assert await sql.column("SELECT status FROM postbus.pending WHERE task_id = 'running'") == ["running"]
        gate.set()
        async with worker("restored") as bus:
            await bus.publish(Entry(text="before"), key="k", id="once")
            await bus.publish(Entry(text="after"), key="k", id="lost")
            await bus.task("wait").signal("verdict")
            results = [await bus.task(id).result(timeout=60) for id in ("ask", "wait", "running")]
            assert (results, charges) == (["won", "won", "paid"], ["running"])
            assert await deliberate(bus, None) == ["I heard 4", "I heard 5"]
            await sql.until_count("pending WHERE status <> 'delayed'", 0)
            assert (await bus.export_state("Register"))["k"] == {"texts": ["before", "after"]}
        assert await sql.count("pending") == 2
        assert await sql.column("SELECT task_id FROM postbus.dead_letters") == ["die"]
