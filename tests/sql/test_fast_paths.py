"""Each short path does just what its general path does.

Two databases go through the same seeded history on a clock that stands still. One has the short paths, and the other
has them turned off. After every call both must have answered, notified and stored the same.
"""

import json
from collections import Counter
from contextlib import AsyncExitStack
from random import Random

import asyncpg
import pytest

from postbus._db.listener import MAIL, Mail
from postbus._model.rows import Claimed, CommitNotes, Finished, MessageRow, Registration
from tests.support import create_database, drop_database
from tests.support.flaws import rewritten

AGENTS = {"Plain": None, "Keyed": "key", "PerTask": "task", "Elsewhere": "key"}
HOSTED = {"Plain": ["A", "B"], "Keyed": ["A"], "PerTask": ["*"]}
TOPICS, KEYS, TASKS = ["news", "new", "other"], ["a", "b", "A"], [None, "t1", "t2"]
TENANTS = [None, "x", "y"]

_SETUP = """
CREATE TABLE clock AS SELECT timestamptz '2030-01-01' AS now;
CREATE OR REPLACE FUNCTION postbus._clock() RETURNS timestamptz LANGUAGE sql AS $$ SELECT now FROM public.clock $$;
SET synchronous_commit = off;
""" + rewritten("_event", "gen_random_uuid()::text", "concat_ws(':', p_type, p_task_id, p_caused_by)")
_GENERAL_ONLY = (
    rewritten("_simple_recipients", "IF m.dropped IS NOT NULL THEN", "IF true THEN")
    + rewritten("_commit_and_claim", "IF cardinality(p_finished) = 1 THEN", "v_is_hop := false; IF false THEN")
    + rewritten("_lock_due", "IF FOUND THEN", "IF true THEN")
    + rewritten("_publish_plain_messages", "IF v_is_plain IS NOT TRUE THEN", "IF true THEN")
)
_RESET = """
DELETE FROM postbus.outbox; DELETE FROM postbus.inbox; DELETE FROM postbus._deliveries; DELETE FROM postbus._unrouted;
DELETE FROM postbus._withdrawn; DELETE FROM postbus._states; DELETE FROM postbus._tasks; DELETE FROM postbus._wakeups;
DELETE FROM postbus._stall_checks; DELETE FROM postbus._usage; DELETE FROM postbus._subscribers;
"""
# The paths may number different agents' rows in another order, and no promise goes by that.
_STORED = """
SELECT jsonb_build_object(
    'outbox', array(SELECT to_jsonb(t) - 'position' FROM postbus.outbox t ORDER BY position),
    'deliveries', array(
        SELECT to_jsonb(t) - 'id' || jsonb_build_object('token', token IS NULL,
            'place', (SELECT message_id FROM postbus.outbox WHERE position = place))
        FROM postbus._deliveries t ORDER BY agent, tenant, key, place),
    'inbox', array(
        SELECT to_jsonb(t) - 'position' - 'delivery_id' FROM postbus.inbox t
        ORDER BY agent, tenant, key, ordinal, message_id),
    'unrouted', array(SELECT to_jsonb(t) - 'position' FROM postbus._unrouted t ORDER BY position),
    'withdrawn', array(SELECT to_jsonb(t) - 'delivery_id' FROM postbus._withdrawn t ORDER BY message_id, agent, key),
    'states', array(SELECT to_jsonb(t) FROM postbus._states t ORDER BY agent, tenant, key),
    'tasks', array(SELECT to_jsonb(t) FROM postbus._tasks t ORDER BY task_id),
    'usage', array(SELECT to_jsonb(t) - 'id' FROM postbus._usage t ORDER BY 1),
    'undos', array(SELECT to_jsonb(t) FROM postbus._undos t ORDER BY id),
    'wakeups', array(SELECT awaits FROM postbus._wakeups ORDER BY 1),
    'stall checks', array(SELECT DISTINCT task_id FROM postbus._stall_checks ORDER BY 1))
"""
_STORE_UNDO = """
INSERT INTO postbus._undos (task_id, delivery_id, name, message)
SELECT task_id, 0, $2, to_json($1::postbus._outgoing) FROM postbus._tasks
WHERE task_id = ($1::postbus._outgoing).task_id AND outcome IS NULL
"""
_REACHED = """
SELECT halt FROM postbus._tasks UNION SELECT 'halted child' FROM postbus._tasks WHERE halted_by <> task_id
UNION SELECT 'undone' FROM postbus.inbox WHERE message_id ^@ 'postbus.undo:'
"""
_SWEEP = "SELECT postbus._time_out_tasks(); " + "SELECT postbus._halt_batch(NULL), postbus._check_tasks(); " * 3
_EXCHANGE = "SELECT * FROM postbus._commit_and_claim('w', 0, NULL, $1, NULL, $2, $3, $4, NULL, NULL, NULL, 100)"


class Side:
    """One of the two databases. Each call returns what must be the same on the other."""

    def __init__(self, connection, has_short_paths):
        self.connection, self.has_short_paths = connection, has_short_paths
        self.claims, self.notified, self._tokens = {}, Counter(), Random(0)

    def hear(self, *notice):
        mail = Mail.read(notice[-1])
        self.notified[mail.agent] += mail.deliveries

    async def execute(self, statement, *args):
        await self.connection.execute(statement, *args)

    async def exchange(self, endings, want):
        """`endings` has the fields of Finished, by the delivery's name. It goes on until a claim is at rest."""
        finished, taken = [self._finished(name, fields) for name, fields in endings.items()] or None, []
        for _ in range(20):
            *rows, last = await self.connection.fetch(
                _EXCHANGE, finished, self._tokens.getrandbits(62), want, [*HOSTED]
            )
            finished, next_in = None, CommitNotes.of(last).next_in
            for claim in map(Claimed._make, rows):
                self.claims[claim.message_id, claim.agent, claim.key] = claim
                taken.append(claim._replace(id=0, token=0))
            if next_in != 0:
                return sorted(taken, key=repr)
        raise AssertionError("the claims never come to rest")

    def _finished(self, name, fields):
        claim = self.claims.pop(name)
        ordinal = None if claim.mailbox is None else (claim.ordinal or 0) + 1
        return Finished(claim.id, claim.token, claim.mailbox, ordinal, **fields)


class History:
    def __init__(self, sides, seed):
        self.sides, self.random, self.count = sides, Random(seed), 0
        self.is_calm = seed % 2  # mostly plain sends, which the hand-off needs

    async def both(self, method, *args):
        outcomes = []
        for side in self.sides:
            side.notified.clear()
            try:
                answer = await getattr(side, method)(*args)
            except asyncpg.PostgresError as error:
                assert error.sqlstate == "PB422", error
                answer = str(error)  # a Conflict
            stored = json.loads(await side.connection.fetchval(_STORED))
            outcomes.append({"answer": answer, "notified": dict(side.notified), **stored})
        for part, short in outcomes[0].items():
            assert short == outcomes[1][part], f"the paths differ in {part}, after {method}{args}"

    def sometimes(self, *values):
        return self.random.choice(values) if self.random.random() < (0.03 if self.is_calm else 0.15) else None

    def new_id(self):
        self.count += 1
        return f"m{self.count}"

    def outcome(self):
        return self.sometimes("completed", "failed")

    def payload(self):
        return self.sometimes(json.dumps("x" * 5000)) or f'{{"n": {self.count}}}'

    def message(self, cause=None):
        pick, task_id = self.random.choice, cause.task_id if cause else self.random.choice(TASKS)
        row = MessageRow(
            self.sometimes("a repeated id", f"postbus.start:{task_id}") or self.new_id(),
            *(
                task_id,
                pick(TOPICS),
                pick(KEYS),
                "A" if self.is_calm else pick("AB"),
                self.payload(),
                pick([*HOSTED] if self.is_calm else [None, None, *AGENTS]),
            ),
            delay=self.sometimes(1.0, 3600.0),
            priority=self.sometimes(0, 0, 1),
            wants_reply=self.sometimes(True),
            after_end=self.sometimes(True),
            settings=self.sometimes('{"messages": 4}', '{"deadline": 3}', '{"tokens": 5}'),
            trace=self.sometimes("a trace"),
            dropped=self.sometimes(None, "dropped by a hook"),
        )
        return (
            row._replace(sender=cause.agent, sender_key=cause.key, caused_by=cause.message_id, depth=1)
            if cause
            else row
        )

    async def subscribe(self):
        pick = self.random.choice
        await self.both(
            "execute",
            "SELECT postbus._add_subscription($1, $2, $3)",
            *(pick([*TOPICS, "ne*", "*"]), pick([*AGENTS]), self.sometimes("a", "fixed")),
        )

    async def publish_plain(self):
        pick, size = self.random.choice, self.random.choice([1, 1, 4])
        columns = [[make() for _ in range(size)] for make in (self.new_id, lambda: pick(KEYS), self.payload)]
        statement = "SELECT postbus._publish_plain_messages($1, $2, $3, $4, $5)"
        await self.both("execute", statement, pick("AAB"), pick(TOPICS), *columns)

    async def publish(self):
        await self.both("execute", "SELECT postbus._publish_batch($1)", [self.message()])

    async def work(self):
        claims, pick = self.sides[0].claims, self.random.choice
        runs, sends, want = (1, 1, 100) if self.is_calm else (pick([1, 1, 3]), pick([0, 1, 1, 2]), pick([0, 100, 100]))
        # Runs that commit together publish in the order of their ids, which only one agent's have alike on both sides.
        names = self.random.sample(sorted(claims), min(len(claims), runs))
        endings = {
            name: {
                "state": claims[name].mailbox and pick([None, self.payload()]),
                "messages": [self.message(claims[name]) for _ in range(sends)] or None,
                "reply": '"yes"' if claims[name].wants_reply else None,
                "outcome": claims[name].task_id and self.outcome(),
                "charges": self.sometimes('[{"tokens": 3, "cost": 0}]'),
            }
            for name in names
            if claims[name].agent == claims[names[0]].agent
        }
        await self.both("exchange", endings, want)

    async def disturb(self):
        statements = [
            "UPDATE clock SET now = now + interval '1.5s'",
            "UPDATE postbus._tasks SET paused_by_hand = NOT paused_by_hand; "
            "SELECT postbus._apply_pause(task_id) FROM postbus._tasks ORDER BY task_id",
            "UPDATE postbus._tasks SET max_messages = spent_messages",
            "SELECT postbus._cancel('t2')",
            "UPDATE postbus._deliveries SET crashes = 3 WHERE state = 'ready' AND key = 'b'",
            "UPDATE postbus._deliveries SET stale = true WHERE state = 'running' AND mailbox IS NOT NULL AND key = 'b'",
        ]
        await self.both("execute", self.random.choice(statements))

    async def play(self):
        for side in self.sides:
            side.claims.clear()
            await side.execute(_RESET)
        moves = {self.subscribe: 1, self.publish_plain: 2, self.publish: 3, self.work: 9, self.disturb: 3}
        for move in [self.subscribe] * 2 + self.random.choices([*moves], [*moves.values()], k=25):
            await move()


class TreeHistory(History):
    """Its handlers start children and fail, its tasks have undo messages, and the sweeper takes their endings on."""

    def message(self, cause=None):
        row = super().message(cause)
        if not (cause and cause.task_id):
            return row
        if cause.after_end or self.random.random() < 0.6:
            return row._replace(after_end=cause.after_end)
        task_id, settings = f"child of {self.new_id()}", json.dumps({"parent": cause.task_id, "tokens": 3})
        return row._replace(message_id=f"postbus.start:{task_id}", task_id=task_id, settings=settings)

    def outcome(self):
        return self.random.choice([None, None, None, "completed", "failed"])

    async def disturb(self):
        if self.random.random() < 0.3:
            await super().disturb()
        else:
            await self.both("execute", "SELECT postbus._cancel($1)", self.random.choice([*TASKS, None, None]))
            await self.both("execute", _SWEEP)

    async def publish(self):
        await super().publish()
        undo = self.message()._replace(sender="Plain", settings=None)
        await self.both("execute", _STORE_UNDO, undo, self.new_id())


class TenantHistory(History):
    """The same keys are in use under several tenants, and now and then an id or a task is another's."""

    def message(self, cause=None):
        row = super().message(cause)
        if cause:
            return row
        usual = TENANTS[TASKS.index(row.task_id)] if row.task_id else self.random.choice(TENANTS)
        return row._replace(tenant=self.sometimes(*TENANTS) or usual)


@pytest.fixture
async def sides(dsn, template):
    agents = [Registration(name, per, ["*"] if per == "task" else ["A", "B"], []) for name, per in AGENTS.items()]
    name, other = await create_database(template)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(drop_database, name)
        sides = [Side(await asyncpg.connect(dsn), True), Side(await asyncpg.connect(other), False)]
        for side in sides:
            stack.callback(side.connection.terminate)
            await side.execute(_SETUP + ("" if side.has_short_paths else _GENERAL_ONLY))
            await side.execute("SELECT postbus._register_agents($1)", json.dumps([each._asdict() for each in agents]))
            await side.execute(
                "INSERT INTO postbus._workers (name, host, pid, handles) VALUES ('w', '', 0, $1)", json.dumps(HOSTED)
            )
            await side.connection.add_listener(MAIL, side.hear)
        yield sides


async def explore(sides, seeds, kind=History):
    for seed in seeds:
        await kind(sides, seed).play()


async def test_the_short_paths_do_what_the_general_ones_do(sides):
    await explore(sides, range(25))


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_they_do_so_in_many_more_histories(sides):
    await explore(sides, range(25, 400))


@pytest.mark.slow
@pytest.mark.timeout(300)
async def test_they_do_so_in_trees_that_are_halted_and_undone(sides):
    reached, wanted = set(), {"failed", "cancelled", "halted child", "undone"}
    for seed in range(200):
        await explore(sides, [seed], TreeHistory)
        reached |= {row[0] for row in await sides[0].connection.fetch(_REACHED)}
        if seed >= 40 and reached >= wanted:
            break
    assert reached >= wanted


@pytest.mark.slow
@pytest.mark.timeout(300)
async def test_they_do_so_with_the_same_keys_under_several_tenants(sides):
    reached = set()
    for seed in range(40):
        await explore(sides, [seed], TenantHistory)
        reached |= {tuple(row) for row in await sides[0].connection.fetch("SELECT tenant, key FROM postbus._states")}
    assert reached >= {("", "a"), ("x", "a"), ("y", "a")}


FLAWS = {
    "plain publish": ("_publish_plain_messages", "WHEN is_parked THEN", "WHEN false THEN"),
    "one message": ("_relay_one", "IF p_notify THEN", "IF false THEN"),
    "hand-off in a halted task": ("_hand_off", "m.task_id IS NOT NULL AND NOT v_is_barred", "false"),
    "hand-off past other mail": ("_hand_off", "agent = ANY (p_agents) AND priority = 0", "false"),
    "hand-off into a held mailbox": ("_hand_off", "key = r.key AND held", "false"),
    "one run": ("_finish_one", "IF ended.has_parked THEN", "IF false THEN"),
    "claim": ("_may_start", "WHERE h.agent = d.agent AND", "WHERE false AND"),
}


@pytest.mark.slow
@pytest.mark.parametrize("path", FLAWS)
async def test_those_histories_show_a_flaw_in_each_short_path(sides, path):
    await sides[0].execute(rewritten(*FLAWS[path]))
    with pytest.raises((AssertionError, asyncpg.UniqueViolationError), match=r"the paths differ|deliveries_held"):
        await explore(sides, range(25))
