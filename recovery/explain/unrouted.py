"""Explains messages that nobody takes, and looks for the name that was meant."""

from typing import NamedTuple

import asyncpg

from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._engine.unknown_agents import near_names
from postbus._model.addressing import start_id
from postbus.recovery._results import Finding
from postbus.recovery._wording import command, counted

sql = Statements(__file__)

_MOST_REASONS = 10


class Unrouted(NamedTuple):
    total: int
    reasons: list[str]


class _Diagnosis(NamedTuple):
    text: str
    meant: dict[str, str]  # the type, topic or recipient that would have been routed


class _Routes:
    """Which agent takes which types, on which topics."""

    def __init__(self, agents: list[asyncpg.Record], subscriptions: list[asyncpg.Record]) -> None:
        self._types: dict[str, list[str]] = {row["name"]: row["types"] for row in agents}
        self._subscriptions = subscriptions

    @classmethod
    async def read(cls, connection: Connection) -> "_Routes":
        return cls(await connection.fetch(sql.agents), await connection.fetch(sql.subscriptions))

    def diagnose(self, message: asyncpg.Record) -> _Diagnosis:
        kind, topic, recipient = message["type"], message["topic"], message["recipient"]
        if recipient is not None and recipient not in self._types:
            takers = [agent for agent, types in self._types.items() if kind in types]
            return _guess(f"No agent named {recipient!r} has ever started.", "recipient", recipient, takers)
        if recipient is not None:
            return _guess(f"{recipient} has no handler for {kind}.", "type", kind, self._types[recipient])
        known = sorted({name for types in self._types.values() for name in types})
        if kind not in known:
            text, meant = _guess(f"No agent that has started handles the type {kind!r}.", "type", kind, known)
            topics = self._topics(meant["type"]) if meant else []
            if topics and not any(_covers(pattern, topic) for pattern in topics):
                meant["topic"] = _instance(topics[0], topic)
            return _Diagnosis(text, meant)
        topics = self._topics(kind)
        if any(_covers(pattern, topic) for pattern in topics):
            text = f"Only the mailbox that published it subscribes to {topic!r}, and publish skips that one; use send."
            if message["sender"] is None:
                return _Diagnosis("A subscription has just appeared, and the next sweep delivers it.", {})
            return _Diagnosis(text, {"recipient": message["sender"]})
        text = f"Nobody subscribes to {kind} on the topic {topic!r}."
        exact = [_instance(pattern, topic) for pattern in topics]
        guess = _guess(text, "topic", topic, exact)
        if guess.meant or not topics:
            return guess
        listed = f"{text} It is taken on {', '.join(map(repr, topics[:10]))}."
        return _Diagnosis(listed, {"topic": exact[0]} if len(topics) == 1 else {})

    def _topics(self, kind: str) -> list[str]:
        return sorted(
            {
                row["topic"]
                for row in self._subscriptions
                if row["type"] == kind or (row["type"] is None and kind in self._types.get(row["agent"], ()))
            }
        )


def _covers(pattern: str, topic: str) -> bool:
    return topic.startswith(pattern[:-1]) if pattern.endswith("*") else topic == pattern


def _instance(pattern: str, topic: str) -> str:
    """The topic under a pattern that is most like the given one: 'parts.*' and 'part.x' give 'parts.x'."""
    return pattern[:-1] + topic.rpartition(".")[2] if pattern.endswith("*") else pattern


def _guess(text: str, part: str, given: str, known: list[str]) -> _Diagnosis:
    near = near_names(given, known)
    if not near:
        return _Diagnosis(text, {})
    return _Diagnosis(f"{text} Did you mean {' or '.join(map(repr, near))}?", {part: near[0]})


async def unrouted_among(connection: Connection, message_ids: list[str]) -> Unrouted:
    """How many of these messages are unrouted, and why."""
    groups = await connection.fetch(sql.unrouted_groups, None, message_ids)
    if not groups:
        return Unrouted(0, [])
    routes, total = await _Routes.read(connection), sum(group["count"] for group in groups)
    heading = f"Unrouted: {counted(total, 'message')}, kept until an agent subscribes."
    reasons = dict.fromkeys(routes.diagnose(group).text for group in groups[:_MOST_REASONS])
    return Unrouted(total, [heading, *reasons])


async def why_unrouted(connection: Connection, messages: list[asyncpg.Record]) -> list[str]:
    """Each message needs its type, topic, recipient and sender."""
    if not messages:
        return []
    routes = await _Routes.read(connection)
    return [routes.diagnose(message).text for message in messages]


async def unrouted_messages(connection: Connection, task: asyncpg.Record) -> list[Finding]:
    groups = await connection.fetch(sql.unrouted_groups, task["task_id"], None)
    routes = await _Routes.read(connection)
    matter = [group for group in groups if group["after_end"] or not (task["halt"] and task["is_final"])]
    return [_finding(group, routes.diagnose(group), task) for group in matter]


def _finding(message: asyncpg.Record, diagnosis: _Diagnosis, task: asyncpg.Record) -> Finding:
    others = f", like {message['count'] - 1:,} more" if message["count"] > 1 else ""
    text = f"{message['type']} {message['message_id']!r} is unrouted{others}. {diagnosis.text}\n"
    worker = command("worker", "MODULE:BUS")
    if task["outcome"] == "timed_out" and not message["after_end"]:
        return Finding(kind="unrouted", text=f"{text}Nothing is delivered until the task is reopened.", commands=())
    # A copy of a request would answer nobody, and one of what follows a halt would be withdrawn.
    is_start = message["message_id"] == start_id(task["task_id"]) and not task["parent_id"]
    if not diagnosis.meant or message["after_end"] or (message["wants_reply"] and not is_start):
        return Finding(
            kind="unrouted", text=f"{text}It is delivered once an agent that takes it starts:", commands=(worker,)
        )
    meant = dict(message) | diagnosis.meant
    if message["wants_reply"]:
        key = None if meant["key"] == task["task_id"] else meant["key"]
        address = {"to": meant["recipient"], "key": key, "tenant": task["tenant"] or None}
        anew = command("publish", meant["type"], meant["payload"], start=True, **address)
        text += "Start a new task under that name, or start an agent that takes it as it is:"
        return Finding(kind="unrouted", text=text, commands=(anew, worker))
    again = command(
        "publish",
        meant["type"],
        meant["payload"],
        topic=None if meant["recipient"] else meant["topic"],
        to=meant["recipient"],
        key=meant["key"],
        task=task["task_id"],
        id=message["copy_id"],
    )
    text += "Publish it again under that name, or start an agent that takes it as it is:"
    return Finding(kind="unrouted", text=text, commands=(again, worker))
