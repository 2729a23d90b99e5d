"""Repairs keep work with its tenant, and each tenant's mailboxes apart."""

import asyncio
import json

import pytest
from pydantic import BaseModel

from postbus import Agent, Bus, Context, InvalidInput, Message, Rate, Reject, handler
from tests.support import running
from tests.support.cli import Cli, cli_fixture  # noqa: F401
from tests.support.jobs import Go, job, until_suspended


class Deposit(Message):
    amount: int
    waits: bool = False


class Balance(BaseModel):
    entries: list[str] = []


is_closed = set()


class Account(Agent[Balance]):
    @handler
    async def on_deposit(self, message: Deposit, ctx: Context) -> list[str]:
        if message.amount < 0 or ctx.tenant in is_closed:
            raise Reject("Refused.")
        amount = await ctx.step(f"count {message.amount}", int, message.amount)
        if message.waits:
            await ctx.wait_for("go")
        self.state.entries.append(f"{ctx.tenant}:{amount}")
        return self.state.entries


app = Bus(agents=[Account])
APP = f"{__name__}:app"


@pytest.fixture
async def bus(dsn):
    is_closed.clear()
    async with Bus(dsn, agents=[Account]) as bus:
        yield bus


async def deposit(bus, amount, tenant, **address):
    await bus.publish(Deposit(amount=amount), key="k", tenant=tenant, **address)
    await bus.run_until_idle()


async def entries(sql):
    return dict(await sql.rows("SELECT tenant, state -> 'entries' FROM postbus.agent_states WHERE key = 'k'"))


async def test_only_its_own_tenants_newer_message_overtakes_a_dead_letter(bus, sql, cli):
    is_closed.update("ab")
    await deposit(bus, 1, "a", id="a1")
    await deposit(bus, 1, "b", id="b1")
    is_closed.clear()
    await deposit(bus, 2, "b")
    await deposit(bus, 2, None)
    await bus.import_state(Account, {"k": {"entries": []}}, tenant="c")

    assert "'b1' is not replayed" in await cli.ok("replay", "--failed")
    await bus.run_until_idle()
    assert await entries(sql) == {"a": ["a:1"], "b": ["b:2"], None: ["None:2"], "c": []}


async def test_a_corrected_payload_stays_with_its_tenant(bus, sql, cli):
    await deposit(bus, -1, "a", id="m")
    await cli.ok("replay", "--message", "m", "--payload", '{"amount": 5}')
    await bus.run_until_idle()
    assert await entries(sql) == {"a": ["a:5"]}
    assert await sql.column("SELECT DISTINCT tenant FROM postbus.messages") == ["a"]


async def test_a_task_that_timed_out_is_reopened_for_its_tenant(bus, sql):
    task = await bus.start(Deposit(amount=1, waits=True), to=Account, key="k", tenant="a", deadline=60)
    await bus.run_until_idle()
    await sql.skip(61)
    await bus.run_until_idle()
    assert await task.status() == "timed_out"
    await deposit(bus, 2, "b")
    await task.replay(deadline=3600)
    await task.signal("go")
    await bus.run_until_idle()
    assert await entries(sql) == {"a": ["a:1"], "b": ["b:2"]}


async def test_a_fork_is_its_originals_tenants_and_takes_that_tenants_state(bus, sql):
    task = await bus.start(Deposit(amount=1, waits=True), task_id="t", tenant="a")
    await task.signal("go")
    await bus.publish(Deposit(amount=9), key="t", tenant="b")
    await bus.run_until_idle()
    await bus.publish(Deposit(amount=2, waits=True), task_id="t")
    await task.signal("go")
    await bus.run_until_idle()

    fork = await task.fork(from_step="count 2", task_id="f")
    await fork.signal("go")
    await bus.run_until_idle()
    assert await bus.export_state(Account, keys=["f"], tenant="a") == {"f": {"entries": ["a:1", "a:2"]}}
    for view in ("tasks", "messages", "handled"):
        assert await sql.column(f"SELECT DISTINCT tenant FROM postbus.{view} WHERE task_id = 'f'") == ["a"]


async def test_an_export_holds_every_tenant_and_imports_to_the_same(bus, sql, dsn, tmp_path):
    for tenant in ("a", "b", None):
        await deposit(bus, 1, tenant)
    before, cli, file = await entries(sql), Cli(None), tmp_path / "states.json"
    file.write_text(await cli.ok("state", "export", "--dsn", dsn))
    only_a = json.loads(await cli.ok("state", "export", "--tenant", "a", "--dsn", dsn))
    assert only_a == {"postbus": {"tenants": {"a": {"Account": {"k": {"entries": ["a:1"]}}}}}}

    await sql.execute("DELETE FROM postbus._states")
    assert "3 of Account" in await cli.ok("state", "import", APP, file, "--dsn", dsn)
    assert await entries(sql) == before


async def test_states_are_not_read_or_written_with_the_tenant_left_out(bus):
    await deposit(bus, 1, None)
    plain = await bus.export_state(Account)
    await deposit(bus, 1, "a")
    with pytest.raises(InvalidInput, match="Pass tenant="):
        await bus.export_state(Account)
    with pytest.raises(InvalidInput, match="Pass tenant="):
        await bus.import_state(Account, {"k": {}})
    assert await bus.export_state(Account, tenant=None) == plain == {"k": {"entries": ["None:1"]}}


async def test_a_rebuild_derives_each_tenants_state_from_its_own_messages(bus, sql, cli):
    for amount, tenant in enumerate(("a", "b", None, "a")):
        await deposit(bus, amount, tenant)
    before = await entries(sql)
    await sql.execute("UPDATE postbus._states SET state = '{\"entries\": []}'")

    await cli.ok("rebuild", APP, "Account", "--tenant", "a")
    assert await entries(sql) == {"a": ["a:0", "a:3"], "b": [], None: []}
    reports = await cli.json("rebuild", APP, "Account", "k")
    assert {each["tenant"]: each["status"] for each in reports} == {None: "rebuilt", "a": "unchanged", "b": "rebuilt"}
    assert await entries(sql) == before


async def test_explain_names_the_head_of_its_own_tenants_mailbox(bus):
    for tenant in (None, "a", "b"):
        await bus.start(Deposit(amount=1, waits=True), key="k", tenant=tenant, task_id=f"first-of-{tenant}")
    task = await bus.start(Deposit(amount=2), key="k", tenant="a")
    await bus.run_until_idle()
    (finding,) = (each for each in (await task.explain()).findings if each.kind == "mailbox")
    assert "'first-of-a'" in finding.text


@pytest.mark.parametrize("limit", [{"tenant_concurrency": 1}, {"tenant_rate": Rate(1, per=3600)}])
async def test_explain_names_the_tenants_limit_that_holds_a_task_up(limit, dsn, sql):
    async def work(ctx):
        await (ctx.wait_for("never") if "tenant_rate" in limit else gate.wait())

    gate = asyncio.Event()
    async with running(Bus(dsn, agents=[job(work, **limit)])) as bus:
        await bus.start(Go(), tenant="a")
        await (
            until_suspended(sql) if "tenant_rate" in limit else sql.until_count("pending WHERE status = 'running'", 1)
        )
        (finding,) = (await (await bus.start(Go(), tenant="a")).explain()).findings
        gate.set()
    assert f"raise the agent's {next(iter(limit))}=" in finding.text


async def test_the_command_that_does_a_cancelled_job_again_keeps_its_tenant(bus, sql, cli):
    task = await bus.start(Deposit(amount=1), key="k", tenant="a")
    await task.cancel()
    await bus.run_until_idle()
    await cli.follow((await task.explain()).findings[0].commands[0])
    await bus.run_until_idle()
    assert await entries(sql) == {"a": ["a:1"]}


async def test_prune_leaves_another_tenants_state_under_the_tasks_id(dsn, sql, cli):
    class Clerk(Agent[Balance], per="task"):
        @handler
        async def on_go(self, message: Go, ctx: Context) -> None:
            self.state.entries.append("x")

    async with Bus(dsn, agents=[Clerk]) as bus:
        await bus.start(Go(), to=Clerk, task_id="t", tenant="a")
        await bus.run_until_idle()
        await sql.skip(86400 * 2)
        await bus.publish(Go(), key="t", tenant="b")
        await bus.run_until_idle()
    await cli.ok("prune", "--older-than", "1d")
    assert await sql.column("SELECT tenant FROM postbus.agent_states") == ["b"]
