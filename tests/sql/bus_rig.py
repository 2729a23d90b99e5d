"""The real bus as the state machine drives it: blocking calls, workers that are only rows, and a clock to move."""

import asyncio
import json
from collections import Counter
from contextlib import contextmanager
from itertools import count
from random import Random
from typing import NamedTuple

from pydantic import RootModel

from postbus import Agent, Bus, Message, handler
from postbus._db.database import Database
from postbus._db.dsn import Dsn
from postbus._model.rows import Claimed, CommitNotes

HOUR = 3600
AGENTS = ["Counter", "Strict", "Audit", "Planner"]

_SETUP = """
CREATE TABLE clock AS SELECT interval '0' AS ahead;
CREATE OR REPLACE FUNCTION postbus._skipped() RETURNS interval LANGUAGE sql STABLE
AS $$ SELECT ahead FROM public.clock $$;
DO $$ BEGIN EXECUTE format('ALTER DATABASE %I SET synchronous_commit = off', current_database()); END $$;
SET synchronous_commit = off
"""
_EMPTYING = """
SELECT string_agg(format('DELETE FROM postbus.%I', tablename), ';') FROM pg_tables
WHERE schemaname = 'postbus' AND tablename NOT IN ('_agents', '_subscribers', 'alembic_version')
"""
_EXCHANGE = "SELECT * FROM postbus._commit_and_claim($1, $2, NULL, $3, $4, $5, $6, $7, NULL, NULL, NULL, 1000)"
_VIEWS = """
SELECT jsonb_build_array('message', CASE sender WHEN 'postbus' THEN caused_by ELSE message_id END, topic, key, task_id)
FROM postbus.messages
UNION ALL SELECT jsonb_build_array('unrouted', message_id) FROM postbus.unrouted
UNION ALL SELECT jsonb_build_array('pending', message_id, agent, key, attempts, worker) FROM postbus.pending
UNION ALL SELECT jsonb_build_array('handled', message_id, agent, key, attempts) FROM postbus.handled
UNION ALL SELECT jsonb_build_array('dead', message_id, agent, key, attempts) FROM postbus.dead_letters
UNION ALL SELECT jsonb_build_array('withdrawn', message_id, agent, key) FROM postbus.withdrawn
UNION ALL SELECT jsonb_build_array('state', agent, key) || state FROM postbus.agent_states
UNION ALL SELECT jsonb_build_array('task', task_id, status) FROM postbus.tasks
"""


class Note(Message):
    pass


class Handled(RootModel):
    root: list[str] = []


# Only their declarations are used: no worker runs.
class Counting(Agent[Handled], name="Counter"):
    @handler(topic="one")
    async def on_one(self, message: Note, ctx): ...

    @handler(topic="all")
    async def on_all(self, message: Note, ctx): ...


class Strict(Agent[Handled], on_dead_letter="hold"):
    @handler(topic="all")
    async def on_all(self, message: Note, ctx): ...


class Audit(Agent):
    @handler(topic="all")
    async def on_all(self, message: Note, ctx): ...


class Planner(Agent[Handled], per="task"):
    @handler(topic="plan")
    async def on_plan(self, message: Note, ctx): ...


class Worker(NamedTuple):
    name: str
    epoch: int


@contextmanager
def rigged(dsn, flaw=None):
    """`flaw` is SQL that breaks the engine."""
    with asyncio.Runner() as runner:
        bus, db = Bus(dsn, agents=[Counting, Strict, Audit, Planner]), Database(Dsn.resolve(dsn), 1)
        rig = Rig(runner.run, bus, db)
        rig.execute(f"{_SETUP}; {flaw or ''}")
        runner.run(bus.__aenter__())
        try:
            yield rig
        finally:
            runner.run(bus.__aexit__(None, None, None))
            db.close()


class Rig:
    def __init__(self, run, bus, db):
        self.run, self.bus, self.db = run, bus, db
        self._tokens = Random(0)

    def execute(self, statements):
        self.run(self.db.transact(lambda connection: connection.execute(statements)))

    def rows(self, query, *args):
        return [tuple(row) for row in self.run(self.db.fetch_once(query, *args, deadline=60))]

    def value(self, query, *args):
        return self.rows(query, *args)[0][0]

    def reset(self):
        self.execute(self.value(_EMPTYING))
        self._names = (f"w{n}" for n in count())

    def views(self):
        return Counter(tuple(json.loads(row)) for (row,) in self.rows(_VIEWS))

    def pass_an_hour(self):
        self.rows(f"UPDATE clock SET ahead = ahead + interval '{HOUR} s'")

    def join(self):
        name, handles = next(self._names), json.dumps({agent: ["Note"] for agent in AGENTS})
        self.rows("INSERT INTO postbus._workers (name, host, pid, handles) VALUES ($1, '', 0, $2)", name, handles)
        return Worker(name, 0)

    def evict(self, worker):
        return self.value("SELECT postbus._remove_worker($1, 0)", worker.name)

    def reconnect(self, worker, known_tokens):
        worker = worker._replace(epoch=worker.epoch + 1)
        assert self.value("SELECT postbus._reconnect_worker($1, $2, $3)", *worker, known_tokens)
        return worker

    def exchange(self, worker, *, done=None, undone=None, want=0, agents=None):
        arguments = (*worker, done or None, undone, self._tokens.getrandbits(63), want, agents)
        *claimed, last = self.run(self.db.fetch_once(_EXCHANGE, *arguments, deadline=60))
        return claimed, CommitNotes.of(last).next_in

    def claim(self, worker, agents, want, done=None):
        """Like a worker, it makes another exchange at once when the last one says so. The first commits `done`."""
        claims = []
        for _ in range(100):
            claimed, next_in = self.exchange(worker, done=done, want=want - len(claims), agents=agents)
            done = None
            claims += map(Claimed._make, claimed or [])
            if len(claims) >= want or next_in is None or next_in > 0:
                return claims
        raise AssertionError("the exchanges never come to rest")

    async def finish_in_session(self, done):
        async with self.db.connection(60) as connection:
            await connection.execute("BEGIN")
            accepted = await connection.fetchval("SELECT postbus._finish_in_session($1)", [done])
            await connection.execute("COMMIT" if accepted else "ROLLBACK")
            return accepted

    async def publish_together(self, messages, rolls_back):
        async with self.db.connection(60) as connection:
            await connection.execute("BEGIN")
            for m in messages:
                await self.bus.publish(Note(), topic=m.topic, key=m.key, task_id=m.task, id=m.id, session=connection)
            await connection.execute("ROLLBACK" if rolls_back else "COMMIT")
