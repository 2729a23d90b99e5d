"""Three workers under random kills, deploys and cut connections.

For a longer run: POSTBUS_STRESS_SEED=7 POSTBUS_STRESS_FAULTS=100 pytest tests/engine/test_stress.py
"""

import os
import random
from collections import defaultdict

import pytest

from postbus import Bus
from tests.apps.tallies import Auditor, Beat, Bookkeeper, Counter, Follower
from tests.support import until

APP = "tests.apps.tallies:bus"
SEED = int(os.environ.get("POSTBUS_STRESS_SEED", "1"))
FAULTS = int(os.environ.get("POSTBUS_STRESS_FAULTS", "6"))
KEYS = [f"k{n}" for n in range(12)]
BEATS_PER_FAULT = 40

_CUT = """
SELECT pg_terminate_backend(pid) FROM pg_stat_activity
WHERE datname = current_database() AND application_name = $1 AND (pid + $2) % $3 = 0
"""


class Crew:
    """Worker processes, each with connections that can be told from the others'."""

    def __init__(self, workers, sql):
        self._workers = workers
        self._sql = sql
        self.processes = {}

    async def start(self, place):
        dsn = self._workers.dsn
        self.processes[place] = await self._workers.start(
            APP, "--drain-timeout", "0", dsn=f"{dsn}{'&' if '?' in dsn else '?'}application_name=worker{place}"
        )

    async def harm(self, place, fault, chance):
        process = self.processes[place]
        await until(lambda: self._sql.count(f"workers WHERE pid = {process.pid}"), 60)
        if fault == "cut":
            await self._sql.execute(_CUT, f"worker{place}", chance.randrange(6), chance.randint(1, 3))
            return
        process.kill() if fault == "kill" else process.terminate()
        await process.wait()
        await self.start(place)


async def publish_some(bus, chance, beats):
    """Adds to `beats`, in the order of publishing: some one by one, some in one transaction."""
    keys = chance.choices(KEYS, weights=range(1, len(KEYS) + 1), k=BEATS_PER_FAULT)
    first = sum(map(len, beats.values()))
    batch = [
        Beat(n=n, pause=chance.random() / 50, fails=chance.choice([0] * 8 + [1, 2]), is_rejected=chance.random() < 0.03)
        for n in range(first, first + BEATS_PER_FAULT)
    ]
    singly = chance.randrange(BEATS_PER_FAULT)
    for beat in batch[:singly]:
        await bus.publish(beat, key=keys[beat.n - first])
    await bus.publish_many(batch[singly:], key=lambda beat: keys[beat.n - first])
    for key, beat in zip(keys, batch, strict=True):
        beats[key].append(beat)


@pytest.mark.timeout(180 + 5 * FAULTS)
@pytest.mark.parametrize("faults", [FAULTS, pytest.param(24, marks=pytest.mark.slow)])
async def test_effects_commit_once_and_in_order_under_random_faults(faults, dsn, sql, workers, tmp_path):
    chance, crew, beats = random.Random(SEED), Crew(workers, sql), defaultdict(list)
    await sql.execute("CREATE TABLE records (id serial, agent text, key text, n integer)")
    for place in range(3):
        await crew.start(place)

    async with Bus(dsn, agents=[Counter, Bookkeeper, Follower, Auditor]) as bus:
        await sql.until_count("workers", 3, timeout=60)
        for number in range(faults):
            goal = await sql.count("handled") + chance.randint(1, 3 * BEATS_PER_FAULT)
            await publish_some(bus, chance, beats)
            await until(lambda goal=goal: sql.value("SELECT count(*) >= $1 FROM postbus.handled", goal), 60)
            await crew.harm(chance.randrange(3), ("cut", "kill", "cut", "cut", "deploy", "cut")[number % 6], chance)
    await sql.until_count("pending", 0, timeout=60 + faults)

    everything = {key: [beat.n for beat in line] for key, line in beats.items()}
    counted = {key: [beat.n for beat in line if not beat.is_rejected] for key, line in beats.items()}
    states = "SELECT key, state -> 'seen' FROM postbus.agent_states WHERE agent = $1"
    records = "SELECT key, array_agg(n ORDER BY {}) FROM records WHERE agent = $1 GROUP BY key"
    assert dict(await sql.rows(states, "Counter")) == counted
    assert dict(await sql.rows(states, "Follower")) == counted
    assert dict(await sql.rows(states, "Bookkeeper")) == everything
    assert dict(await sql.rows(records.format("id"), "Bookkeeper")) == everything
    assert dict(await sql.rows(records.format("n"), "Auditor")) == counted
    assert list(tmp_path.glob("*.overlap")) == []

    rejected = sorted(beat.n for line in beats.values() for beat in line if beat.is_rejected)
    assert await sql.column("SELECT payload -> 'n' FROM postbus.dead_letters ORDER BY 1") == rejected
    assert await sql.count("messages WHERE type = 'DeliveryFailed'") == len(rejected)
    assert await sql.column("SELECT error FROM postbus.failures WHERE NOT crashed AND error NOT LIKE '%as told'") == []
    assert not await sql.count(
        "handled h JOIN postbus.messages m USING (message_id) "
        "WHERE attempts <> 1 + coalesce((payload -> 'fails')::int, 0)"
    )
    assert [process.returncode for process in crew.processes.values()] == [None] * 3
