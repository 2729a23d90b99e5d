"""An id that is reused for other content is refused in every front end, and a true repeat never is."""

import asyncio
import json
from uuid import UUID, uuid4

import asyncpg
import psycopg
import pytest
from pydantic import BaseModel, Field

from postbus import Agent, Bus, Conflict, Intervention, Message, handler
from postbus._model import origins
from tests.support import connected, running, until
from tests.support.cli import cli_fixture  # noqa: F401
from tests.support.jobs import Go, Note, job
from tests.support.serving import api_fixture, ok, refused  # noqa: F401


class Line(BaseModel):
    item: str
    id: UUID = Field(default_factory=uuid4)


class Order(Message, name="conflicts.Order"):
    n: int
    rush: bool = False
    id: UUID = Field(default_factory=uuid4)
    lines: list[Line] = Field([])
    by_shelf: dict[int, Line] = Field(default_factory=dict)
    tags: set[int] = Field(default_factory=set)


class Spawn(Message):
    n: int
    how: str = "return"


class Shop(Agent):
    @handler
    async def on_order(self, message: Order, ctx) -> int:
        return message.n

    @handler
    async def on_spawn(self, message: Spawn, ctx):
        ctx.start(Order(n=message.n), task_id="child")
        if message.how == "session":
            await ctx.session()
        elif message.how == "flush":
            try:
                await ctx.flush()
            except Conflict:
                return


def order(n=1, item="a", **fields):
    return Order(n=n, lines=[Line(item=item)], by_shelf={7: Line(item="b")}, **fields)


def later_order():
    """The class after a deploy."""

    class Later(Message, name="conflicts.Order"):
        n: int
        rush: bool = True
        labels: list[str] = Field(default_factory=lambda: ["new"])

    return Later


async def test_each_call_refuses_other_content_and_takes_a_repeat(dsn, sql):
    async with running(Bus(dsn, agents=[Shop])) as bus:
        calls = [
            lambda m: bus.publish(m, id="publish"),
            lambda m: bus.publish(m, id="unrouted", topic="nobody"),
            lambda m: bus.send(m, to=Shop, id="send"),
            lambda m: bus.ask(m, to=Shop, id="ask"),
            lambda m: bus.start(m, task_id="start"),
            lambda m: bus.task("start").signal("go", m, id="signal"),
            lambda m: asyncio.to_thread(bus.blocking.publish, m, id="blocking"),
            lambda m: asyncio.to_thread(bus.blocking.start, m, task_id="blocking"),
        ]
        for call in calls:
            for same in (order(tags={0, 8}), order(tags={8, 0}), order(tags={0, 8}, rush=False)):
                await call(same)
            for other in (order(2, tags={0, 8}), order(item="c", tags={0, 8}), order(tags={0, 8}, rush=True), order()):
                with pytest.raises(Conflict, match=r"id '\w+' belongs to .* another (payload|value)"):
                    await call(other)
        bus.blocking.close()
    assert (await sql.count("messages WHERE sender IS NULL"), await sql.count("_signals")) == (7, 1)


async def test_the_address_counts_and_a_default_does_not(dsn):
    async with Bus(dsn) as bus:
        await bus.publish(Order(n=1), id="m", key="k")
        await bus.publish(later_order()(n=1), id="m", key="k", priority=3, delay=5)
        for what, address in {"key": {"key": None}, "topic": {"topic": "t"}, "task": {"task_id": "t"}}.items():
            with pytest.raises(Conflict, match=f"another {what}"):
                await bus.publish(Order(n=1), id="m", **{"key": "k"} | address)
        with pytest.raises(Conflict, match="another recipient"):
            await bus.send(Order(n=1), to="Shop", id="m", key="k")
        with pytest.raises(Conflict, match="another type"):
            await bus.publish(Spawn(n=1), id="m", key="k")
        (filled := Order(n=1)).lines.append(Line(item="added in place"))
        with pytest.raises(Conflict):
            await bus.publish(filled, id="m", key="k")


async def test_a_start_after_another_message_keeps_its_limits_and_a_repeat_changes_none(dsn, sql):
    async with Bus(dsn) as bus:
        for task_id, session in (("own", None), ("callers", sql.connection)):
            await bus.publish(Order(n=1), task_id=task_id)
            for deadline in (60, 6000):
                async with sql.connection.transaction():
                    await bus.start(Order(n=1), task_id=task_id, deadline=deadline, session=session)
        for _ in range(2):
            await asyncio.gather(*(bus.start(Order(n=1), task_id=id, deadline=60) for id in ("new", str(uuid4()))))
    assert await sql.count("tasks WHERE deadline < now() + interval '61s'") == 5


async def test_of_concurrent_calls_only_those_with_other_content_fail(dsn, sql):
    async with Bus(dsn) as bus:
        calls = [bus.publish(Order(n=n % 2), id="m") for n in range(6)] + [bus.publish(Order(n=9)) for _ in range(4)]
        results = await asyncio.gather(*calls, return_exceptions=True)
    won = await sql.value("SELECT payload -> 'n' FROM postbus.messages WHERE message_id = 'm'")
    assert [isinstance(each, Conflict) for each in results] == [n % 2 != won for n in range(6)] + [False] * 4
    assert await sql.count("messages") == 5


async def test_a_callers_transaction_stays_usable_even_if_the_rival_commits_meanwhile(dsn, sql):
    bus = Bus(dsn)
    async with connected(dsn) as ours, connected(dsn) as rival, ours.connection.transaction():
        async with rival.connection.transaction():
            await bus.start(Order(n=1), task_id="t", session=rival.connection)
            late = asyncio.create_task(bus.start(Order(n=2), task_id="t", session=ours.connection))
            await until(lambda: sql.value("SELECT true FROM pg_locks WHERE $1 = pid AND NOT granted", pid(ours)))
        with pytest.raises(Conflict, match="task id 't'"):
            await late
        await bus.task("t").signal("go", 1, id="s", session=ours.connection)
        with pytest.raises(Conflict):
            await bus.task("t").signal("go", 2, id="s", session=ours.connection)
        await bus.publish(Order(n=3), id="after", session=ours.connection)
    with psycopg.connect(dsn) as connection:
        with pytest.raises(Conflict):
            bus.blocking.publish(Order(n=4), id="after", session=connection)
        bus.blocking.publish(Order(n=4), session=connection)
    assert await sql.column("SELECT payload -> 'n' FROM postbus.messages ORDER BY 1") == [1, 3, 4]


def pid(sql):
    return sql.connection.get_server_pid()


@pytest.mark.parametrize("how", ["return", "flush", "session"])
async def test_a_handler_that_reuses_a_task_id_is_a_dead_letter_at_once(dsn, sql, how):
    async with Bus(dsn, agents=[Shop]) as bus:
        for key, n in (("first", 1), ("same", 1), ("other", 2)):
            await bus.publish(Spawn(n=n, how=how), key=key)
            await bus.run_until_idle()
    ((key, attempts, error),) = await sql.rows("SELECT key, attempts, error FROM postbus.dead_letters")
    assert (key, attempts) == ("other", 1)
    assert "Conflict: The task id 'child' belongs to a message with another payload" in error


async def test_sql_the_command_line_and_http_agree_with_python(dsn, sql, cli, api, tmp_path):
    def post(path, n, key):
        body = {"type": "conflicts.Order", "payload": {"n": n}}
        return api.post(path, json=body, headers={"Idempotency-Key": key})

    async with Bus(dsn) as bus:
        await bus.publish(Order(n=1), id="m")
        await bus.start(Order(n=1), task_id="t")
    for call in ("publish('conflicts.Order', $1, id => 'm')", "start('conflicts.Order', $1, task_id => 't')"):
        await sql.execute(f"SELECT postbus.{call}", '{ "n" : 1.0 }')
        with pytest.raises(asyncpg.PostgresError, match="another payload") as raised:
            await sql.execute(f"SELECT postbus.{call}", '{"n": 2}')
        assert raised.value.sqlstate == "PB422"
    for path, key in (("/api/messages", "m"), ("/api/tasks", "t")):
        assert ok(await post(path, 1, key))["duplicate"]
        assert "another payload" in refused(await post(path, 2, key))
    for value, status in ((1, 200), (1, 200), (2, 422)):
        ok(await api.post("/api/tasks/t/signal", json={"name": "go", "value": value, "id": "s"}), status)

    await cli.ok("publish", "conflicts.Order", '{"n": 1}', "--id", "m")
    assert "another payload" in await cli.fails("publish", "conflicts.Order", '{"n": 2}', "--id", "m")
    lines = [{"type": "conflicts.Order", "payload": {"n": n}, "id": id} for id, n in (("a", 1), ("b", 1), ("a", 2))]
    (file := tmp_path / "orders.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert "The id 'a'" in await cli.fails("publish", "--file", file)
    assert await sql.count("messages WHERE sender IS NULL") == 2


class Stamp(Intervention):
    """Removes the number, and gives another message at each call."""

    async def on_publish(self, message, envelope):
        return message.model_copy(update={"n": 0, "lines": [Line(item=str(uuid4()))]})


async def test_a_rewritten_message_is_known_by_what_its_caller_gave(dsn, sql):
    async with Bus(dsn, agents=[Shop], interventions=[Stamp()]) as guarded, Bus(dsn) as plain:
        await guarded.publish(Order(n=1234567), id="at its source")
        await plain.publish(Order(n=1234567), id="by the worker")
        await guarded.run_until_idle()
        for id in ("at its source", "by the worker"):
            await sql.execute("SELECT postbus.publish('conflicts.Order', '{\"n\": 1234567}', id => $1)", id)
            for bus in (guarded, plain):
                await bus.publish(Order(n=1234567), id=id)
                with pytest.raises(Conflict):
                    await bus.publish(Order(n=2), id=id)
    assert await sql.count("outbox o WHERE o::text LIKE '%1234567%'") == 0


async def test_a_mended_message_is_known_by_its_first_payload(dsn, sql, cli):
    publish = "SELECT postbus.start('conflicts.Order', '{\"n\": \"one\"}', task_id => 't')"
    async with Bus(dsn, agents=[Shop]) as bus:
        await sql.execute(publish)
        await bus.run_until_idle()
        await cli.ok("replay", "--message", "postbus.start:t", "--payload", '{"n": 1}')
        await bus.run_until_idle()
        await sql.execute(publish)
    assert await sql.count("handled") == 1


async def test_a_row_with_no_origin_is_compared_in_what_the_repeat_sets(dsn, sql):
    async with Bus(dsn, interventions=[Stamp()]) as guarded, Bus(dsn) as plain:
        await plain.start(order(), task_id="plain", key="inherited")
        await plain.task("plain").signal("go", order(), id="s")
        await guarded.publish(order(), id="rewritten")
        await sql.execute("UPDATE postbus.outbox SET origin = NULL; UPDATE postbus._signals SET unset = NULL")

        await plain.start(order(), task_id="plain")
        await plain.start(later_order()(n=1), task_id="plain")
        await plain.task("plain").signal("go", order(), id="s")
        await guarded.publish(order(), id="rewritten")
        with pytest.raises(Conflict):
            await plain.start(order(2), task_id="plain")


@pytest.mark.parametrize(
    ("payload", "unset"),
    [
        ('{"bb": [1.50, 1e21, -0.0, 1.5e-7, 0, true, null], "é": {}, "a": "\\"\\\\\\n\\u001f\\u007f/😀"}', None),
        ('{"a\\u0000": "\\ud800", "gone": 1}', {"gone": True}),
        ('{"set": [{"x": "é", "id": 1}, {"x": "z", "id": 2}, 10, 9]}', {"set": [{"0": {"id": True}}]}),
    ],
)
async def test_python_and_postgres_make_the_same_digest(sql, payload, unset):
    origin = {"unset": unset} if unset else {}
    theirs = await sql.value("SELECT postbus._given_digest('T', 'é', $1, $2)", payload, origin)
    assert origins.rewritten(origin, "T", "é", payload)["digest"] == theirs


async def test_what_was_spent_before_a_flush_that_conflicts_is_charged(dsn, sql):
    async def work(ctx):
        ctx.start(Note(text="second"), task_id="taken")
        ctx.spend(tokens=5)
        await ctx.flush()

    async with Bus(dsn, agents=[job(work)]) as bus:
        await bus.start(Note(text="first"), task_id="taken")
        await bus.start(Go())
        await bus.run_until_idle()
    assert await sql.count("dead_letters WHERE error LIKE 'Conflict:%'") == 1
    assert await sql.column("SELECT tokens FROM postbus.usage") == [5]
