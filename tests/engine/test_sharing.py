"""How workers share mail, and how one worker shares a backlog between two connections."""

import asyncio
import itertools
import time
from collections import Counter
from contextlib import AsyncExitStack

import pytest
from pydantic import BaseModel

from postbus import Agent, Bus, Message, Rate, Retry, handler
from postbus._db.database import Database
from postbus._db.listener import MAIL, Mail
from postbus._engine import claims, worker
from postbus._engine.commits import Batch
from postbus._engine.tuning import sharing, split_batches
from tests.support import running, until
from tests.support.flaws import rewritten
from tests.support.proxy import Proxy


class Chore(Message):
    n: int = 0
    holds: bool = False


class Total(BaseModel):
    seen: list[int] = []


class Hand(Agent):
    @handler
    async def on_chore(self, message: Chore, ctx):
        if message.holds:
            await asyncio.Future()


class Tally(Agent[Total]):
    @handler
    async def on_chore(self, message: Chore, ctx):
        self.state.seen.append(message.n)


def stop_polling(monkeypatch):
    for module in (claims, worker):
        monkeypatch.setattr(module, "POLL", 3600)


@pytest.fixture
def exchanges(monkeypatch):
    """The arguments of every call of postbus._commit_and_claim."""
    calls, fetch_once = [], Database.fetch_once

    async def noting(self, sql, *args, **options):
        if sql is worker.sql.commit_and_claim:
            calls.append(args)
        return await fetch_once(self, sql, *args, **options)

    monkeypatch.setattr(Database, "fetch_once", noting)
    return calls


@pytest.fixture
async def fleet(dsn, monkeypatch):
    """Starts workers that do not poll, and reexchanges once each knows of the others."""
    stop_polling(monkeypatch)
    async with AsyncExitStack() as stack:

        async def start(count, **options):
            buses = [Bus(dsn, agents=[Hand], **options) for _ in range(count)]
            for bus in buses:
                await stack.enter_async_context(running(bus))

            def known():
                return [s.worker._sharing._places.get("Hand", (0, 0))[1] for bus in buses for s in bus._services]

            await until(lambda: known() == [count] * count)
            return buses[0]

        yield start


async def held(sql):
    return sorted(await sql.column("SELECT count(*) FROM postbus.pending WHERE status = 'running' GROUP BY worker"))


@pytest.mark.parametrize("stride", [1, 2, 3, 8])
async def test_sharing_hands_out_each_delivery_once_and_evenly(stride):
    looks, shares = [], Counter()
    fleet = [sharing.Sharing({"A b"}, lambda share, n=n: looks.append((n, share))) for n in range(8)]
    for place, each in enumerate(fleet):
        each.place(f'{{"A b": [{place}, 7]}}')
    for number in range(400):
        deliveries = 1 if number % 10 else number + 1
        for each in fleet:
            each.hear(MAIL, f"{1000 + number * stride} {deliveries} A b")
        assert sum(share for _, share in looks) == deliveries
        shares.update(n for n, _ in looks if deliveries == 1)
        looks.clear()
    for each in fleet:
        each.close()
    assert len(shares) == 8 and max(shares.values()) < 1.5 * min(shares.values())


async def test_a_publish_sends_few_of_many_workers_to_the_database(fleet, sql, exchanges):
    bus = await fleet(8)
    exchanges.clear()
    for n in range(24):
        await bus.publish(Chore(n=n))
        await sql.until_count("handled", n + 1)
    assert len(exchanges) <= 24 * 4 + 8  # a claim, a commit and a second look; a herd would make nine
    assert await sql.value("SELECT count(DISTINCT worker) FROM postbus.handled") >= 4


async def test_a_burst_is_shared_out_although_one_worker_could_hold_it(fleet, sql, monkeypatch):
    monkeypatch.setattr(sharing, "_SECOND_LOOK", 3600)
    bus = await fleet(4)
    await bus.publish_many([Chore(holds=True)] * 42)
    await sql.until_count("pending WHERE status = 'running'", 42)
    assert await held(sql) == [10, 10, 11, 11]


async def test_mail_reaches_every_free_place_though_it_was_announced_as_one(fleet, sql):
    await fleet(5, concurrency=2)
    await sql.execute("SELECT postbus.publish('Chore', '{\"holds\": true}') FROM generate_series(1, 12)")
    await sql.until_count("pending WHERE status = 'running'", 10)
    assert await held(sql) == [2] * 5


async def test_mail_that_falls_to_a_worker_who_is_deaf_is_taken_by_the_next(fleet, sql):
    bus = await fleet(2)
    (service,) = bus._services
    service.worker.connections.listener.remove(service.worker._sharing.hear)
    for n in range(8):
        await bus.publish(Chore(n=n))
        await sql.until_count("handled", n + 1)


async def peers(sql, bus, handles):
    """Adds 500 workers that seem to have room and take nothing. Reexchanges once the real one has seen them."""
    await sql.execute(
        "INSERT INTO postbus._workers (name, host, pid, handles, has_room, pooled, last_seen) "
        "SELECT 'peer' || n, 'peer', n, $1, true, true, now() + interval '1h' FROM generate_series(1, 500) n",
        handles,
    )
    return await beaten(sql, bus)


async def beaten(sql, bus):
    (service,) = await until(lambda: bus._services)

    async def beats():
        return await sql.value("SELECT beats FROM postbus._workers WHERE name = $1", service.worker._identity.name) or 0

    goal = await beats() + 2

    async def reached():
        return await beats() >= goal

    await until(reached)
    return service.worker


@pytest.fixture
async def alone(dsn, sql, monkeypatch):
    """A worker that does not poll."""
    stop_polling(monkeypatch)
    async with running(Bus(dsn, agents=[Hand])) as bus:
        yield bus


async def test_mail_does_not_fall_to_workers_that_lack_its_type(alone, sql):
    await peers(sql, alone, {"Hand": ["OlderChore"]})
    await alone.publish(Chore())
    await sql.until_count("handled", 1, timeout=10)


async def test_mail_that_fell_to_workers_who_left_is_taken_by_the_rest(alone, sql):
    await peers(sql, alone, {"Hand": ["Chore"]})
    await alone.publish(Chore())
    await sql.execute("DELETE FROM postbus._workers WHERE host = 'peer'")
    await sql.until_count("handled", 1, timeout=10)


async def test_an_evicted_worker_forgets_those_who_left_meanwhile(alone, sql):
    evicted = await peers(sql, alone, {"Hand": ["Chore"]})
    await sql.execute("DELETE FROM postbus._workers")
    await sql.until_count("_workers", 1)
    assert await beaten(sql, alone) is evicted
    await alone.publish(Chore())
    await sql.until_count("handled", 1, timeout=10)


async def test_taking_a_share_does_not_put_off_a_rate_limited_agent(dsn, sql, monkeypatch):
    class Paced(Agent, rate=Rate(1, per=1)):
        @handler(topic="paced")
        async def on_chore(self, message: Chore, ctx): ...

    stop_polling(monkeypatch)
    async with running(Bus(dsn, agents=[Hand, Paced])) as bus:
        called = await beaten(sql, bus)
        await bus.publish_many([Chore(), Chore()], topic="paced")
        await sql.until_count("handled", 1)
        called.connections.listener.remove(called._sharing.hear)
        await bus.publish(Chore(holds=True), priority=1)
        called.look(1)
        await sql.until_count("handled", 2, timeout=10)


@pytest.mark.parametrize("messages", [1, 2])
async def test_mail_for_many_instances_is_announced_in_full(dsn, sql, messages):
    heard = []
    async with Bus(dsn, agents=[Tally, Hand]) as bus:
        for key in ("default", "a", "b", "c"):
            for topic in ("Chore", "Ch*", "*"):
                await bus.subscribe(topic, to=Tally, key=key)
        await sql.connection.add_listener(MAIL, lambda *notice: heard.append(Mail.read(notice[-1])))
        await bus.publish_many([Chore()] * messages)
    await until(lambda: len(heard) >= 2)
    assert sorted((mail.agent, mail.deliveries) for mail in heard) == [("Hand", messages), ("Tally", 4)]
    assert await sql.count("pending") == 5 * messages
    assert await sql.count("unrouted") == 0


async def test_a_timeout_does_not_count_the_time_before_its_handler_began(dsn, sql):
    class Blocker(Agent):
        @handler(topic="block")
        async def on_chore(self, message: Chore, ctx):
            time.sleep(1.1)

    class Brief(Agent):
        @handler(timeout=1, retry=Retry(attempts=1))
        async def on_chore(self, message: Chore, ctx):
            await asyncio.sleep(0.01)

    async with Bus(dsn, agents=[Blocker, Brief]) as bus:
        await bus.publish(Chore(), topic="block", priority=1)
        await bus.publish(Chore())
        await bus.run_until_idle()
    assert await sql.column("SELECT error FROM postbus.dead_letters") == []
    assert await sql.count("handled") == 2


async def drain(url, sql, exchanges):
    async with Bus(url, agents=[Tally], concurrency=128) as bus:
        await bus.publish_many([Chore(n=n) for n in range(1500)], key=lambda chore: str(chore.n % 500))
        await bus.run_until_idle()
    states = dict(await sql.rows("SELECT key, state -> 'seen' FROM postbus.agent_states"))
    assert states == {str(n): [n, n + 500, n + 1000] for n in range(500)}
    assert await sql.count("failures") == 0
    assert any(done and not want for _, _, _, done, _, _, want, *_ in exchanges), "nothing was committed aside"


async def test_a_backlog_is_committed_beside_the_claims_once_and_in_order(dsn, sql, exchanges):
    await drain(dsn, sql, exchanges)


async def test_what_fails_to_commit_beside_the_claims_commits_with_them(dsn, sql, exchanges):
    refusal = "IF p_want = 0 THEN RAISE disk_full; END IF; IF p_steps IS NOT NULL THEN"
    await sql.execute(rewritten("_commit_and_claim", "IF p_steps IS NOT NULL THEN", refusal))
    await drain(dsn, sql, exchanges)


async def test_a_commit_beside_the_claims_whose_answer_is_lost_counts_once(dsn, sql, exchanges, monkeypatch):
    commit_aside, lost = Batch.commit, []

    def losing(batch, db, who):
        if not lost:
            lost.append(proxy.lose_answer(to=batch.items[0].row.token.to_bytes(8)))
        return commit_aside(batch, db, who)

    monkeypatch.setattr(Batch, "commit", losing)
    async with Proxy(dsn) as proxy:
        await drain(proxy.url, sql, exchanges)
        await lost[0]


async def test_handlers_that_move_in_step_alternate_in_halves_and_store_every_step(dsn, sql, exchanges, monkeypatch):
    monkeypatch.setattr(split_batches, "thread_time", itertools.count(step=60).__next__)  # as if handlers took long

    async def double(n: int) -> int:
        return 2 * n

    class Walker(Agent[Total]):
        @handler
        async def on_chore(self, message: Chore, ctx):
            self.state.seen = [await ctx.step(f"step-{n}", double, message.n + n) for n in range(5)]

    async with Bus(dsn, agents=[Walker], concurrency=200) as bus:
        await bus.publish_many([Chore(n=n) for n in range(80)], key=lambda chore: str(chore.n))
        await bus.run_until_idle()

    assert [len(steps) for _, _, steps, *_ in exchanges if steps] == [40] * 10
    states = dict(await sql.rows("SELECT key, state -> 'seen' FROM postbus.agent_states"))
    assert states == {str(n): [2 * (n + step) for step in range(5)] for n in range(80)}
