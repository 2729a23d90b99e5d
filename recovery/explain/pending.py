"""Explains what each unfinished delivery of a task waits for. Deliveries that wait alike make one finding."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeAlias

import asyncpg

from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus.recovery._results import Finding
from postbus.recovery._wording import by_status, command, counted, excerpt, instant, listed
from postbus.recovery.explain.children import joins_of
from postbus.recovery.explain.dead import DeadLetters
from postbus.recovery.explain.signals import Signals

sql = Statements(__file__)

# What makes two findings of a kind count as the same, and the finding.
Cause: TypeAlias = tuple[tuple[object, ...], Finding]

_MOST_HEADS = 20  # dead ones whose remedies are worked out
_MOST_AWAITED = 5  # that are named
_HEAD_STATES = {
    "running": "is running",
    "waiting": "is in a wait",
    "dead": "is a dead letter",
    "paused": "belongs to a paused task",
}


async def pending_deliveries(connection: Connection, task: asyncpg.Record) -> list[Finding]:
    deliveries = await connection.fetch(sql.pending_deliveries, task["task_id"], task["now"])
    if not deliveries:
        return []
    situation = _Situation(task)
    await situation.read(connection)
    firsts: dict[tuple[object, ...], Finding] = {}
    counts: Counter[tuple[object, ...]] = Counter()
    for delivery in deliveries:
        for likeness, finding in situation.causes(delivery):
            firsts.setdefault((finding.kind, *likeness), finding)
            counts[finding.kind, *likeness] += 1
    return [
        replace(first, text=f"({counts[same]:,} alike) {first.text}") if counts[same] > 1 else first
        for same, first in firsts.items()
    ]


class _Situation:
    """What a task's deliveries may be waiting for: waits, mailboxes, workers and limits."""

    def __init__(self, task: asyncpg.Record) -> None:
        self._task = task
        self._show = (command("show", task["task_id"]),)

    async def read(self, connection: Connection) -> None:
        task_id, now = self._task["task_id"], self._task["now"]
        self._waits: dict[int, list[asyncpg.Record]] = {}
        for wait in await connection.fetch(sql.waits, task_id):
            self._waits.setdefault(wait["delivery_id"], []).append(wait)
        self._heads = {(h["agent"], h["key"]): h for h in await connection.fetch(sql.mailbox_heads, task_id, now)}
        self._dead_heads = {
            head["id"]: (await DeadLetters.read(connection, delivery_id=head["id"])).findings()[0]
            for head in [each for each in self._heads.values() if each["state"] == "dead"][:_MOST_HEADS]
        }
        hosted = await connection.fetch(sql.hosted_types)
        self._workers = {row["name"] for row in hosted}
        self._agents = {row["agent"] for row in hosted}
        self._hosted = {(row["agent"], row["type"]) for row in hosted}
        self._limits = await connection.fetch(sql.agent_limits, now, task_id)
        self._joins = await joins_of(connection, task_id)
        self._signals = await Signals.read(connection, task_id)

    def _is_hosted(self, agent: str, type_name: str) -> bool:
        return (agent, type_name) in self._hosted or (agent, "*") in self._hosted

    def causes(self, delivery: asyncpg.Record) -> Iterator[Cause]:
        waits = self._waits.get(delivery["id"], [])
        if delivery["stopping"]:
            yield self._clean_up(delivery)
        if delivery["state"] == "running":
            if delivery["worker"] not in self._workers:
                yield self._worker_lost(delivery)
            elif delivery["stopping"]:
                return
            elif waits:
                yield from (self._wait(delivery, wait) for wait in waits)
            else:
                yield self._running(delivery)
            return
        if self._task["is_paused"] and not delivery["stopping"]:
            return
        is_hosted = self._is_hosted(delivery["agent"], delivery["type"])
        if not is_hosted:
            yield self._no_worker(delivery)
        head = self._heads.get((delivery["agent"], delivery["key"]))
        if not delivery["is_due"]:
            if delivery["state"] == "waiting":
                yield from (self._wait(delivery, wait) for wait in waits)
            else:
                yield self._later(delivery)
        elif head and head["id"] != delivery["id"]:
            if head["held"] or head["task_id"] != self._task["task_id"]:  # else the head's own finding says it all
                yield self._behind(delivery, head)
        elif is_hosted:
            yield self._due(delivery)

    def _running(self, delivery: asyncpg.Record) -> Cause:
        text = f"{delivery['agent']} is handling {delivery['type']} {delivery['message_id']!r}"
        text += f" on worker {delivery['worker']}, since {instant(delivery['started_at'])}."
        return (delivery["agent"],), Finding(kind="running", text=f"{text} To see its steps:", commands=self._show)

    def _clean_up(self, delivery: asyncpg.Record) -> Cause:
        is_running = delivery["state"] == "running"
        does = f"is cleaning up on worker {delivery['worker']}" if is_running else "runs once more, only to clean up"
        text = f"The handler of {_named(delivery)} was stopped, and {does}. To see its steps:"
        return (delivery["agent"], is_running), Finding(kind="clean_up", text=text, commands=self._show)

    def _worker_lost(self, delivery: asyncpg.Record) -> Cause:
        text = (
            f"Worker {delivery['worker']} stopped answering while it ran {_named(delivery)}. "
            "Any worker frees that by itself; so does a sweep:"
        )
        commands = command("sweep"), command("worker", "MODULE:BUS")
        return (delivery["worker"],), Finding(kind="worker_lost", text=text, commands=commands)

    def _no_worker(self, delivery: asyncpg.Record) -> Cause:
        agent, kind = delivery["agent"], delivery["type"]
        if agent in self._agents:
            text = f"The workers that host {agent} have no handler for {kind} {delivery['message_id']!r}."
        else:
            text = f"No running worker hosts {agent}, which is owed {kind} {delivery['message_id']!r}."
        commands = (
            command("worker", "MODULE:BUS"),
            command("discard", message=delivery["message_id"], agent=agent, pending=True),
        )
        text += " Start one that does or, if that code is gone for good, discard the delivery:"
        return (agent, kind if agent in self._agents else None), Finding(kind="no_worker", text=text, commands=commands)

    def _wait(self, delivery: asyncpg.Record, wait: asyncpg.Record) -> Cause:
        agent, since = delivery["agent"], instant(wait["started_at"])
        until = f", until {instant(wait['wake_at'])}" if wait["wake_at"] else ""
        if step := wait["retried_step"]:
            text = (
                f"{agent} tries step {step!r} again at {instant(wait['wake_at'])}. Its last attempt failed:\n"
                f"{excerpt(wait['error'] or '')}\nTo see every attempt:"
            )
            return (agent, step), Finding(kind="retry", text=text, commands=self._show)
        if wait["kind"] == "sleep":
            text = f"{agent} sleeps until {instant(wait['wake_at'])}, and then goes on by itself. To see its steps:"
            return (agent,), Finding(kind="timer", text=text, commands=self._show)
        if wait["kind"] == "join":
            return self._join(delivery, wait, f"since {since}{until}")
        if wait["kind"] == "ask":
            callee = wait["recipient"]
            text = f"{agent} has waited since {since} for {callee}'s reply to {wait['type']} {wait['awaits']!r}{until}."
            if self._is_hosted(callee, wait["type"]):
                return (agent, callee), Finding(kind="reply", text=f"{text} To see the request:", commands=self._show)
            text += " No running worker takes that request:"
            return (agent, callee), Finding(kind="reply", text=text, commands=(command("worker", "MODULE:BUS"),))
        finding = self._signals.finding(delivery, wait, f"since {since}{until}")
        return (agent, wait["awaits"], wait["prompt"], wait["details"]), finding

    def _join(self, delivery: asyncpg.Record, wait: asyncpg.Record, times: str) -> Cause:
        join = self._joins[delivery["id"], wait["name"]]
        enough = f"{join['at_least']:,} of " if join["at_least"] else ""
        text = f"{delivery['agent']} has waited for {enough}{counted(join['total'], 'task')} {times}"
        text += f": {by_status(join['counts'])}.\n" if join["counts"] else ".\n"
        if not join["pending"]:
            text += "All have ended. Any worker wakes it by itself; so does a sweep:"
            return (delivery["agent"],), Finding(kind="join", text=text, commands=(command("sweep"),))
        text += f"Yet to end: {listed(join['pending'], _MOST_AWAITED)}. To look at the first, or to list the children:"
        commands = command("explain", join["pending"][0]), command("tasks", parent=self._task["task_id"])
        return (delivery["id"], wait["name"]), Finding(kind="join", text=text, commands=commands)

    def _later(self, delivery: asyncpg.Record) -> Cause:
        at = instant(delivery["run_at"])
        if not delivery["runs"]:
            text = f"{_named(delivery)} is delayed until {at}, and then runs by itself. To see it:"
            return (delivery["agent"],), Finding(kind="delay", text=text, commands=self._show)
        text = (
            f"{_named(delivery)} runs again at {at}, after {counted(delivery['attempts'], 'failed attempt')}:\n"
            f"{excerpt(delivery['error'] or 'It was handed back.')}\nTo see every failure:"
        )
        show = command("show", self._task["task_id"], tracebacks=True)
        return (delivery["agent"], delivery["error"]), Finding(kind="retry", text=text, commands=(show,))

    def _behind(self, delivery: asyncpg.Record, head: asyncpg.Record) -> Cause:
        is_foreign = head["task_id"] not in (None, self._task["task_id"])
        state = _HEAD_STATES.get(head["state"], "is to run again" if head["held"] else "is first in line")
        text = (
            f"{_named(delivery)} waits for the mailbox {head['key']!r}, where {head['type']} {head['message_id']!r}"
            + (f" of task {head['task_id']!r}" if is_foreign else "")
            + f" {state}."
        )
        one = {"message": head["message_id"], "agent": head["agent"]}
        explain = (command("explain", head["task_id"]),) if is_foreign else ()
        if head["state"] == "dead":
            text += " Mend or discard that one:"
            remedies = self._dead_heads[head["id"]].commands if head["id"] in self._dead_heads else ()
            commands = (*dict.fromkeys((*remedies, command("discard", **one))), *explain)
        elif head["state"] == "running":
            commands = explain or self._show
        else:
            text += " Get that one going, or discard it:"
            commands = (*(explain or self._show), command("discard", **one, pending=True))
        return (head["id"],), Finding(kind="mailbox", text=text, commands=commands)

    def _due(self, delivery: asyncpg.Record) -> Cause:
        agent, worker = delivery["agent"], (command("worker", "MODULE:BUS"),)
        for limit in (each for each in self._limits if each["name"] == agent):
            scope = " for this tenant" if limit["prefix"] else ""
            if limit["concurrency"] and limit["running"] >= limit["concurrency"]:
                kind = "concurrency"
                text = f"waits for room: {agent} runs its limit of {limit['concurrency']:,} at once{scope}."
            elif limit["rate_count"] and limit["started"] >= limit["rate_count"] and not delivery["resumes"]:
                kind = "rate"
                text = (
                    f"waits until {instant(limit['again_at'])} or later: {agent} has used its "
                    f"{counted(limit['rate_count'], 'start')} per {limit['rate_period'].total_seconds():g} s{scope}."
                )
            else:
                continue
            remedy = f"To go faster, raise the agent's {limit['prefix']}{kind}= and restart its workers:"
            return (agent,), Finding(kind=kind, text=f"{_named(delivery)} {text} {remedy}", commands=worker)
        text = f"{_named(delivery)} is ready, and runs as soon as a worker has room. If that takes long, add one:"
        return (agent,), Finding(kind="queued", text=text, commands=worker)


def _named(delivery: asyncpg.Record) -> str:
    return f"{delivery['type']} {delivery['message_id']!r} for {delivery['agent']}"
