"""What a claim costs among many tenants, or beside one tenant's large backlog, against its cost among ten."""

import secrets
from collections.abc import AsyncIterator
from functools import partial
from statistics import median
from time import monotonic
from typing import Any, NamedTuple

from report import MET, Options, Table, check
from scratch import connected, scratch_database
from shapes import in_turn

from postbus import Agent, Bus, Context, Message, Rate, handler

LIMIT = 2.0
WANTS = (1, 100)
FILL = """
SELECT postbus._relay_batch(array(
    SELECT json_populate_record(NULL::postbus._outgoing, json_build_object(
        'message_id', gen_random_uuid(), 'type', 'Work', 'topic', 'Work', 'key', 'k', 'payload', '{}',
        'tenant', $1 || n % $2, 'delay', $4::float8))
    FROM generate_series(1, $3) n), false) IS NULL
"""
CLAIM = """
SELECT cardinality(claimed), turns FROM postbus._claim('w', '{"Sink": ["Work"]}', $1, $2, '{Sink}', NULL, $3, 1, $4)
"""
FINISH = "DELETE FROM postbus._deliveries WHERE agent = 'Sink' AND state = 'running'"


class Work(Message):
    pass


class Crowd(NamedTuple):
    tenants: int
    deliveries: int  # of them all
    delay: float | None = None


async def claim_ms(server: str, limits: dict[str, Any], crowds: list[Crowd], want: int, claims: int) -> float:
    class Sink(Agent, **limits):
        @handler
        async def on_work(self, message: Work, ctx: Context) -> None:
            pass

    async with scratch_database(server) as dsn, Bus(dsn, agents=[Sink]), connected(dsn) as connection:
        for number, crowd in enumerate(crowds):
            for done in range(0, crowd.deliveries, 50_000):
                count = min(50_000, crowd.deliveries - done)
                await connection.execute(FILL, f"{number}-", crowd.tenants, count, crowd.delay)
        await connection.execute("VACUUM ANALYZE")
        times, turns, limited = [], "{}", ["Sink"] if limits else None
        for _ in range(claims):
            began = monotonic()
            ((taken, turns),) = await connection.fetch(CLAIM, secrets.randbits(63), want, limited, turns)
            times.append(monotonic() - began)
            check("Deliveries claimed", taken, want)
            await connection.execute(FINISH)
        return 1000 * median(times)


async def run(server: str, options: Options) -> AsyncIterator[Table]:
    many, backlog, claims = options.size((10_000, 1_000_000, 200), (200, 2000, 3))
    ten = Crowd(10, 2 * claims * max(WANTS))
    limits = {"tenant_concurrency": 50, "tenant_rate": Rate(10**6, per=1)}
    cases: dict[str, tuple[dict[str, Any], list[Crowd]]] = {
        f"{many:,} tenants": ({}, [Crowd(many, ten.deliveries)]),
        f"{many:,} tenants, with limits for each": (limits, [Crowd(many, ten.deliveries)]),
        f"{many:,} more tenants that only wait": ({}, [ten, Crowd(many, many, 3600)]),
        f"One more tenant with {backlog:,} ready": ({}, [ten, Crowd(1, backlog)]),
    }
    table = Table("A claim among tenants", ["With", "Taking", "Among ten, ms", "ms", "Times as long", "Limit", MET])
    for name, (own_limits, crowds) in cases.items():
        for want in WANTS:
            each = (partial(claim_ms, server, own_limits, some, want, claims) for some in ([ten], crowds))
            small, large = await in_turn(options, *each)
            table.add(name, want, small, large, large / small, LIMIT, large / small <= LIMIT)
    yield table
