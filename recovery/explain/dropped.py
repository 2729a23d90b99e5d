"""Explains the messages and replies that interventions dropped."""

import asyncpg

from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus.recovery._results import Finding
from postbus.recovery._wording import command, excerpt

sql = Statements(__file__)


async def dropped_messages(connection: Connection, task: asyncpg.Record) -> list[Finding]:
    return [_finding(row, task) for row in await connection.fetch(sql.drops, task["task_id"])]


def _finding(row: asyncpg.Record, task: asyncpg.Record) -> Finding:
    agents = ", ".join(agent for agent in row["agents"] if agent != "*")
    subject = f"{row['type']} {row['message_id']!r}"
    subject = (
        f"The reply of {agents} to {subject}" if row["what"] == "reply" else subject + (agents and f" for {agents}")
    )
    alike = f"({row['count']:,} alike) " if row["count"] > 1 else ""
    text = f"{alike}{subject} was dropped by an intervention:\n{excerpt(row['reason'].removeprefix('dropped by '))}\n"
    show = command("show", task["task_id"])
    if task["outcome"] or row["what"] == "reply":
        return Finding(kind="dropped", text=f"{text}A drop is final. To see where it was:", commands=(show,))
    publish = command("publish", row["type"], "JSON", task=task["task_id"])
    text += "A drop is final. If the task needs it, publish one in its place:"
    return Finding(kind="dropped", text=text, commands=(publish, show))
