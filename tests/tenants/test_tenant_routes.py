"""Walks the OpenAPI document with one tenant's token, and with the ids of another tenant and of none."""

import asyncio
import json
from typing import NamedTuple
from urllib.parse import quote

import pytest
from pydantic import BaseModel

from postbus import Agent, Bus, Context, Message, Reject, Retry, handler
from postbus._db.database import Database
from postbus._db.dsn import Dsn
from postbus._operations import agents, leases
from postbus.recovery.sweep.sweeper import Sweeper
from tests.support.serving import client, ok, served
from tests.support.tokens import Tokens

OWN, OTHER, NOBODY, MISSING, HOST = "alpha", "bravo", "nobody", "missing", "rackhost"
SECRETS = (OTHER, NOBODY, HOST)  # every text of each holds its name


class Order(Message):
    does: str
    text: str


class Memory(BaseModel):
    text: str = ""


class Desk(Agent[Memory]):
    @handler(retry=Retry(attempts=1))
    async def on_order(self, order: Order, ctx: Context) -> None:
        self.state.text += order.text
        await ctx.step(f"think-{order.text}", lambda: order.text)
        if order.does == "done":
            ctx.start(Order(does="idle", text=order.text), key="desk", task_id=f"{order.text}-child")
            ctx.complete(order.text)
        elif order.does == "asking":
            await ctx.approve(f"May {order.text}?", details=order.text)
        elif order.does == "unsure":
            await ctx.step("pay", lambda: int(order.text), once=True)
        elif order.does == "dead":
            raise Reject(f"No {order.text}")


async def seed(dsn, sql):
    """The keys are the same for each owner, so that a mailbox which is found without its tenant shows."""
    async with Bus(dsn, agents=[Desk]) as bus, Database(Dsn.resolve(dsn)) as db:
        await agents.declare(
            db, "Remote", [agents.Subscription("Far", None)], per=None, holds=False, concurrency=None, rate=None
        )
        for name, tenant in ((NOBODY, None), (OTHER, OTHER), (OWN, OWN)):
            for does in ("done", "asking", "unsure", "dead", "idle"):
                key = "desk" if does in ("done", "idle") else does
                await bus.start(Order(does=does, text=name), task_id=f"{name}-{does}", key=key, tenant=tenant)
            await bus.publish(Order(does="dead", text=name), id=f"{name}-loose", key="dead", tenant=tenant)
            await bus.subscribe(f"lost-{name}", to=Desk)
        await bus.run_until_idle()
        for name, tenant in ((NOBODY, None), (OTHER, OTHER), (OWN, OWN)):
            await bus.start(Order(does="idle", text=name), task_id=f"{name}-behind", key="asking", tenant=tenant)
            await bus.start(Order(does="idle", text=name), task_id=f"{name}-lost", topic="lost-bra", tenant=tenant)
            await sql.execute("SELECT postbus.start('Far', '{}', task_id => $1, tenant => $2)", f"{name}-far", tenant)
        for seconds in (1, 3600):  # a crash, and then a run
            await leases.appear(db, HOST, HOST, "Remote", None)
            claimed = await leases.claim(db, HOST, "Remote", ["Far"], 3, seconds, None)
            assert len(claimed.deliveries) == 3
            await sql.skip(60)
            await sql.execute("SELECT postbus._expire_leases()")
            await sql.skip(600)
    assert await sql.count(f"failures WHERE worker = '{HOST}'") == 3
    await sql.execute("UPDATE postbus.inbox SET worker = $1", HOST)
    await sql.execute("UPDATE postbus._failures SET worker = $1", HOST)
    return {each["task_id"]: each["lease"] for each in claimed.deliveries}


class Ids:
    def __init__(self, name, wait="999999-0123456789", lease="999999-0000000000000001", ref="999999.1"):
        self.name, self.wait, self.lease, self.ref = name, wait, lease, ref

    def task(self, kind):
        return f"{self.name}-{kind}"

    def message(self, kind):
        return f"postbus.start:{self.task(kind)}"

    def blanked(self, text):
        """An answer may repeat the id that it was asked about, and nothing else."""
        for kind in (*KINDS, "loose"):
            text = text.replace(f"'{self.task(kind)}'", "ID").replace(f'"{self.task(kind)}"', "ID")
            text = text.replace(f"'{self.message(kind)}'", "ID")
        return text.replace(self.wait, "ID")


KINDS = ("done", "child", "asking", "unsure", "dead", "idle", "behind", "lost", "far")


class Call(NamedTuple):
    """With the tenant's own ids, the answer must be a success that holds `shows`."""

    id: str | None = None
    body: dict | None = None
    query: dict | None = None
    shows: str = OWN


def order(**fields):
    return {"type": "Order", "payload": {"does": "idle", "text": OWN}, **fields}


def selections(ids):
    by_name = [{"task_ids": [ids.task("dead")]}, {"message_id": ids.task("loose")}, {"only": [ids.ref]}]
    return [Call(body=each | {"dry_run": True}) for each in by_name]


# In this order, as the later ones change what the earlier ones read.
CALLS = {
    "list_tasks": lambda ids: [
        Call(query={"parent_id": ids.task("done")}),
        Call(query={"q": ids.name}),
        Call(query={"q": f"No {ids.name}", "status": "failed"}),
        Call(query={"q": ids.message("done")}),
    ],
    "list_messages": lambda ids: [Call(query={"task_id": ids.task("done")}), Call(query={"q": ids.name})],
    "list_waits": lambda ids: [Call(query={"task_id": ids.task("asking")})],
    "get_message": lambda ids: [Call(ids.task("loose")), *(Call(ids.message(kind)) for kind in KINDS)],
    "show": lambda ids: [*(Call(ids.task(kind)) for kind in KINDS), Call(ids.task("done"), query={"history": False})],
    "explain": lambda ids: [Call(ids.task(kind)) for kind in KINDS],
    "events": lambda ids: [Call(ids.task("done")), Call("-", query={"id": ids.task("done")})],
    "fork": lambda ids: [Call(ids.task("lost"), shows='"duplicate": false')],
    "signal": lambda ids: [Call(ids.task("idle"), {"name": "go"})],
    "set_budget": lambda ids: [Call(ids.task("idle"), {"tokens": 5}), Call(ids.task("idle"), {})],
    "pause": lambda ids: [Call(ids.task("idle"), shows='"changed": true')],
    "resume": lambda ids: [Call(ids.task("idle"), shows='"changed": true')],
    "answer": lambda ids: [Call(ids.wait, {"value": True})],
    "replay": selections,
    "discard": lambda ids: [*selections(ids), Call(body={"pending": True, "task_ids": [ids.task("behind")]})],
    "settle": lambda ids: [Call(body={"message_id": ids.message("unsure"), "step": "pay", "result": 1})],
    "replay_task": lambda ids: [Call(ids.task("dead"))],
    "cancel": lambda ids: [Call(ids.task("far"), shows='"changed": true')],
    "cancel_many": lambda ids: [Call(body={"task_ids": [ids.task("lost")]}, shows='"changed": true')],
}
# An id that is missing is free for these, so they cannot answer the same for one that is taken.
CREATING = {
    "publish": lambda ids: [
        (404, Call(body=order(task_id=ids.task("idle")))),
        (422, Call(body=order(id=ids.task("loose")))),
    ],
    "start": lambda ids: [(422, Call(body=order(task_id=ids.task("idle"))))],
    "fork": lambda ids: [(422, Call(f"{OWN}-lost", {"task_id": ids.task("done")}))],
}
# These name no id, and must still reach the tenant's own alone.
SWEEPING = {
    "list_tasks": [
        *(Call(query={"status": status}) for status in ("waiting", "running", "stalled", "failed", "completed")),
        *(Call(query=query) for query in ({}, {"type": "Order"}, {"roots": True}, {"q": "order"}, {"tenant": OWN})),
    ],
    "list_messages": [
        *(Call(query={"status": status}) for status in ("pending", "dead", "unrouted")),
        *(Call(query=query) for query in ({}, {"key": "desk"}, {"sender": "Desk"}, {"q": "does"}, {"tenant": OWN})),
    ],
    "list_waits": [Call(), Call(query={"tenant": OWN})],
    "publish": [Call(body=order(id=f"{OWN}-new")), Call(body=order(task_id=f"{OWN}-idle"))],
    "start": [Call(body=order(task_id=f"{OWN}-new", tenant=OWN))],
    "replay": [Call(body={"failed": True, "agent": "Desk", "key": "dead", "out_of_order": True})],
    "discard": [Call(body={"failed": True}), Call(body={"pending": True, "agent": "Desk"})],
}
FORBIDDEN = {
    "set_price": lambda ids: Call(body={"model": "m", "input": 1, "output": 1}),
    "subscribe": lambda ids: Call("Spy", {"subscriptions": [{"type": "Order"}]}),
    "get_agent": lambda ids: Call("Remote"),
    "unsubscribe": lambda ids: Call("Remote", query={"topic": "Far"}),
    "claim": lambda ids: Call("Remote"),
    "extend": lambda ids: Call(ids.lease),
    "complete": lambda ids: Call(ids.lease),
    "fail": lambda ids: Call(ids.lease, {"error": "e"}),
    "release": lambda ids: Call(ids.lease),
}
PUBLIC = {"healthz", "readyz"}


class Walk:
    def __init__(self, api, sql, document, ids):
        self.api, self.sql, self.ids = api, sql, ids
        self.operations = {
            operation["operationId"]: (method, path, operation)
            for path, methods in document["paths"].items()
            for method, operation in methods.items()
        }

    async def send(self, name, call):
        method, path, _ = self.operations[name]
        if call.id:
            path = path[: path.index("{")] + quote(call.id, safe="") + path[path.index("}") + 1 :]
        return await self.api.request(method, path, json=call.body, params=call.query)

    async def works(self, name, call):
        response = await self.send(name, call)
        assert response.is_success, (name, call, response.text)
        text = response.text if name == "events" else json.dumps(response.json())
        assert call.shows in text, (name, call, text)
        assert not [secret for secret in SECRETS if secret in text + str(response.headers)], (name, call, text)

    async def rows_of_others(self):
        tables = await self.sql.column("SELECT tablename FROM pg_tables WHERE schemaname = 'postbus'")
        parts = (f"SELECT '{table} ' || t::text AS line FROM postbus.{table} t" for table in tables)
        query = f"SELECT line FROM ({' UNION ALL '.join(parts)}) lines WHERE line ~ '{OTHER}|{NOBODY}' ORDER BY 1"
        return await self.sql.column(query)


@pytest.fixture
async def walk(dsn, sql, monkeypatch):
    held = await seed(dsn, sql)
    ids = {MISSING: Ids(MISSING)}
    for name in (OWN, OTHER, NOBODY):
        wait = await sql.value("SELECT wait_id FROM postbus.waits WHERE task_id = $1", f"{name}-asking")
        ref = await sql.value(
            "SELECT ref FROM postbus._deliveries d, postbus._listed(d.id) WHERE task_id = $1", f"{name}-dead"
        )
        ids[name] = Ids(name, wait, held[f"{name}-far"], ref)
    # With no sweeper, only a request can change a row.
    monkeypatch.setattr(Sweeper, "run", lambda *_, **__: asyncio.Event().wait())
    token = await Tokens(dsn).create("ann", "--tenant", OWN)
    async with served(dsn) as operator, client(operator.base_url, token) as api:
        walk = Walk(api, sql, ok(await api.get("/openapi.json")), ids)
        before = await walk.rows_of_others()
        assert {"outbox", "inbox", "_tasks", "_deliveries", "_steps", "_states"} <= {row.split()[0] for row in before}
        yield walk
        assert await walk.rows_of_others() == before


@pytest.mark.slow
async def test_the_ids_of_others_are_missing_and_the_tenants_own_work(walk):
    for name, calls in CALLS.items():
        for owner in (OTHER, NOBODY):
            foreign, missing = walk.ids[owner], walk.ids[MISSING]
            for call, like in zip(calls(foreign), calls(missing), strict=True):
                got, wanted = await walk.send(name, call), await walk.send(name, like)
                assert got.status_code == wanted.status_code, (name, call, got.text)
                assert got.status_code == 404 or got.json().get("items", got.json().get("deliveries")) is not None
                assert foreign.blanked(got.text) == missing.blanked(wanted.text), (name, call)
        for call in calls(walk.ids[OWN]):
            await walk.works(name, call)


@pytest.mark.slow
async def test_what_names_no_id_or_takes_one_reaches_no_other_tenant(walk):
    for name, calls in CREATING.items():
        for owner in (OTHER, NOBODY):
            for status, call in calls(walk.ids[owner]):
                response = await walk.send(name, call)
                assert response.status_code == status, (name, call, response.text)
                assert owner not in walk.ids[owner].blanked(response.text)
    for name, calls in SWEEPING.items():
        for call in calls:
            in_query = walk.operations[name][0] == "get"
            part = "query" if in_query else "body"
            naming = call._replace(**{part: (getattr(call, part) or {}) | {"tenant": OTHER}})
            assert (await walk.send(name, naming)).status_code == 403, (name, call)
            await walk.works(name, call)
    assert await walk.sql.count(f"messages WHERE payload ->> 'text' = '{OWN}' AND tenant IS DISTINCT FROM '{OWN}'") == 0
    assert await walk.sql.count(f"dead_letters WHERE tenant = '{OWN}'") == 0


@pytest.mark.slow
async def test_what_is_about_the_whole_bus_is_forbidden(walk):
    for name, call in FORBIDDEN.items():
        for ids in walk.ids.values():
            assert (await walk.send(name, call(ids))).status_code == 403, name
    assert (await walk.api.get("/metrics")).status_code == 403
    for name in PUBLIC:
        assert ok(await walk.send(name, Call())) == {"status": "ok"}
