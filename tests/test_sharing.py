"""How workers share mail, and how one worker shares a backlog between two connections."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack

import pytest
from pydantic import BaseModel

from postbus import Agent, Bus, Message, handler
from postbus._storage.database import Database
from postbus._storage.listener import MAIL
from postbus._worker import lots, worker
from tests.flaws import rewritten
from tests.proxy import Proxy
from tests.support import running, until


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


@pytest.fixture
def turns(monkeypatch):
    """The arguments of every call of postbus._turn."""
    calls, fetch_once = [], Database.fetch_once

    async def noting(self, sql, *args, **options):
        if sql is worker._TURN:
            calls.append(args)
        return await fetch_once(self, sql, *args, **options)

    monkeypatch.setattr(Database, "fetch_once", noting)
    return calls


@pytest.fixture
async def crew(dsn, monkeypatch):
    """Starts workers that do not poll, and returns once each knows of the others."""
    monkeypatch.setattr(worker, "_POLL", 3600)
    async with AsyncExitStack() as stack:

        async def start(count, **options):
            buses = [Bus(dsn, agents=[Hand], **options) for _ in range(count)]
            for bus in buses:
                await stack.enter_async_context(running(bus))

            def known():
                return [s._worker.lots._places.get("Hand", (0, 0))[1] for bus in buses for s in bus._services]

            await until(lambda: known() == [count] * count)
            return buses[0]

        yield start


async def held(sql):
    return sorted(await sql.column("SELECT count(*) FROM postbus.pending WHERE status = 'running' GROUP BY worker"))


@pytest.mark.parametrize("stride", [1, 2, 3, 8])
async def test_lots_hand_out_each_delivery_once_and_evenly(stride):
    looks, shares = [], Counter()
    crew = [lots.Lots({"A b"}, lambda share, n=n: looks.append((n, share))) for n in range(8)]
    for place, each in enumerate(crew):
        each.place(f'{{"A b": [{place}, 7]}}')
    for number in range(400):
        deliveries = 1 if number % 10 else number + 1
        for each in crew:
            each.hear(MAIL, f"{1000 + number * stride} {deliveries} A b")
        assert sum(share for _, share in looks) == deliveries
        shares.update(n for n, _ in looks if deliveries == 1)
        looks.clear()
    for each in crew:
        each.close()
    assert len(shares) == 8 and max(shares.values()) < 1.5 * min(shares.values())


async def test_a_publish_sends_few_of_many_workers_to_the_database(crew, sql, turns):
    bus = await crew(8)
    turns.clear()
    for n in range(24):
        await bus.publish(Chore(n=n))
        await sql.until_count("handled", n + 1)
    assert len(turns) <= 24 * 4 + 8  # a claim, a commit and a second look; a herd would make nine
    assert await sql.value("SELECT count(DISTINCT worker) FROM postbus.handled") >= 4


async def test_a_burst_is_shared_out_although_one_worker_could_hold_it(crew, sql, monkeypatch):
    monkeypatch.setattr(lots, "_SECOND_LOOK", 3600)
    bus = await crew(4)
    await bus.publish_many([Chore(holds=True)] * 42)
    await sql.until_count("pending WHERE status = 'running'", 42)
    assert await held(sql) == [10, 10, 11, 11]


async def test_mail_reaches_every_free_place_though_it_was_announced_as_one(crew, sql):
    await crew(5, concurrency=2)
    await sql.execute("SELECT postbus.publish('Chore', '{\"holds\": true}') FROM generate_series(1, 12)")
    await sql.until_count("pending WHERE status = 'running'", 10)
    assert await held(sql) == [2] * 5


async def test_mail_that_falls_to_a_worker_who_is_deaf_is_taken_by_the_next(crew, sql):
    bus = await crew(2)
    (service,) = bus._services
    service._worker.connections.listener.remove(service._worker.lots.hear)
    for n in range(8):
        await bus.publish(Chore(n=n))
        await sql.until_count("handled", n + 1)


async def drain(url, sql, turns):
    async with Bus(url, agents=[Tally], concurrency=128) as bus:
        await bus.publish_many([Chore(n=n) for n in range(1500)], key=lambda chore: str(chore.n % 500))
        await bus.run_until_idle()
    states = dict(await sql.rows("SELECT key, state -> 'seen' FROM postbus.agent_states"))
    assert states == {str(n): [n, n + 500, n + 1000] for n in range(500)}
    assert await sql.count("failures") == 0
    assert any(done and not want for _, _, _, done, _, _, want, *_ in turns), "nothing was committed aside"


async def test_a_backlog_is_committed_beside_the_claims_once_and_in_order(dsn, sql, turns):
    await drain(dsn, sql, turns)


async def test_what_fails_to_commit_beside_the_claims_commits_with_them(dsn, sql, turns):
    refusal = "IF p_want = 0 THEN RAISE disk_full; END IF; IF p_steps IS NOT NULL THEN"
    await sql.execute(rewritten("_turn", "IF p_steps IS NOT NULL THEN", refusal))
    await drain(dsn, sql, turns)


async def test_a_commit_beside_the_claims_whose_answer_is_lost_counts_once(dsn, sql, turns, monkeypatch):
    commit_aside, lost = worker.Worker._commit_aside, []

    def losing(self, batch):
        if not lost:
            lost.append(proxy.lose_answer(to=batch.items[0].row.token.to_bytes(8)))
        return commit_aside(self, batch)

    monkeypatch.setattr(worker.Worker, "_commit_aside", losing)
    async with Proxy(dsn) as proxy:
        await drain(proxy.url, sql, turns)
        await lost[0]
