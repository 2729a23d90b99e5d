"""Explains a wait for a signal or a person, and the signals that did not end it."""

from dataclasses import dataclass
from typing import Self

import asyncpg

from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._model.schemas import wanted
from postbus.recovery._results import Finding
from postbus.recovery._wording import CANCELLING, command, excerpt

sql = Statements(__file__)

_EARLIER_ANSWER = "An earlier question was answered, which does not count for this one:"


@dataclass(frozen=True)
class Signals:
    task_id: str
    untaken: list[str]  # the names of those that queue
    set_aside: list[asyncpg.Record]

    @classmethod
    async def read(cls, connection: Connection, task_id: str) -> Self:
        untaken = [name for (name,) in await connection.fetch(sql.untaken_signals, task_id)]
        return cls(task_id, untaken, await connection.fetch(sql.signals_set_aside, task_id))

    def finding(self, delivery: asyncpg.Record, wait: asyncpg.Record, times: str) -> Finding:
        agent, name = delivery["agent"], wait["awaits"]
        if wait["has_signal"]:
            text = f"The signal {name!r} has arrived, and {agent} reads it when a worker next runs it."
            return Finding(kind="queued", text=text, commands=(command("show", self.task_id),))
        what = {"approval": "an approval", "turn": "an answer"}.get(wait["question"], f"the signal {name!r}")
        lines = [f"{agent} has waited for {what} {times}."]
        lines += [excerpt(wait[part]) for part in ("prompt", "details") if wait[part]]
        lines += self._in_vain(wait)
        if delivery["is_over"]:
            cancel = [] if delivery["is_halted"] else [command("cancel", self.task_id)]
            how = f"{CANCELLING} A discard runs neither. " if cancel else ""
            lines.append(f"Its task has ended, so nothing in it can be approved. {how}To end the wait:")
            discard = command("discard", message=delivery["message_id"], agent=agent, pending=True)
            signal = [] if wait["question"] == "approval" else [command("signal", self.task_id, name, "JSON")]
            commands = (*cancel, *signal, *([] if delivery["state"] == "running" else [discard]))
        elif wait["question"] == "approval":
            lines.append("To approve, or to refuse:")
            commands = (command("answer", wait["wait_id"], "true"), command("answer", wait["wait_id"], "false"))
        else:
            lines.append(f"It takes {wanted(wait['schema'])}. To answer:" if wait["schema"] else "To answer:")
            commands = (command("answer", wait["wait_id"], "JSON"),)
        return Finding(kind="signal", text="\n".join(lines), commands=commands)

    def _in_vain(self, wait: asyncpg.Record) -> list[str]:
        name, lines = wait["awaits"], []
        if wait["earlier_answer"]:
            lines += [_EARLIER_ANSWER, excerpt(wait["earlier_answer"])]
        for row in self.set_aside:
            if row["name"] == name and row["taken_at"] >= wait["started_at"]:
                lines += ["This was sent, and set aside:", excerpt(f"{row['value']}\n{row['set_aside']}")]
        if wait["question"] and name in self.untaken:
            lines.append(f"A signal {name!r} was sent before this question was asked, and so does not count.")
        if others := [other for other in self.untaken if other != name]:
            lines.append(f"Signals that nothing has taken: {', '.join(map(repr, others))}.")
        return lines
