"""Waits for other tasks: ctx.result and ctx.join. _sql/joins.sql counts their endings."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from postbus._engine.retrace.branches import Branch
from postbus._engine.retrace.entries import Entry
from postbus._engine.waits import Waits
from postbus._model import checks
from postbus._model.codec import Undecodable, decode_untyped
from postbus._model.errors import AwaitedTaskFailed, InvalidInput, Reject, TaskFailed
from postbus._model.plain_data import fingerprint

T = TypeVar("T")


@dataclass(frozen=True)
class JoinedTasks(Generic[T]):
    """How the tasks stood when `ctx.join` returned. Each is in one of the three, in the order in which it was given."""

    results: dict[str, T]
    failures: dict[str, TaskFailed]  # failed, cancelled or timed out, or left with nothing but dead letters
    pending: list[str]


def listed_ids(task_ids: Iterable[str]) -> list[str]:
    if isinstance(task_ids, str):
        raise InvalidInput("ctx.join takes a list of task ids; use ctx.result for one.")
    return list(dict.fromkeys(checks.text("A task's id", task_id) for task_id in task_ids))


def join_digest(task_ids: list[str], at_least: int | None) -> str:
    return fingerprint((sorted(task_ids), at_least), whole=True)


@dataclass(frozen=True)
class Join:
    method: str
    task_ids: list[str]
    at_least: int | None
    timeout: float | None
    returns: Any

    async def outcome(self, waits: Waits, branch: Branch, site: str, refusal: str | None) -> JoinedTasks[Any]:
        if not self.task_ids:
            return JoinedTasks({}, {}, [])
        digest = join_digest(self.task_ids, self.at_least)
        entry = await waits.wait(
            branch,
            Entry("", "join", self.method, digest, site),
            old_stem=lambda: "join",
            refusal=refusal,
            awaits=f"postbus.join:{digest}",
            timeout=self.timeout,
            members=json.dumps({"task_ids": self.task_ids, "at_least": self.at_least}),
        )
        if entry.result is None:
            raise Reject(entry.error)
        return self._joined({task_id: ending for task_id, *ending in json.loads(entry.result)})

    def _joined(self, endings: dict[str, list[Any]]) -> JoinedTasks[Any]:
        joined: JoinedTasks[Any] = JoinedTasks({}, {}, [])
        for task_id in self.task_ids:
            status, result, error = endings.get(task_id) or [None] * 3
            if status is None:
                joined.pending.append(task_id)
            elif status == "completed":
                joined.results[task_id] = self._decoded(task_id, result)
            else:
                joined.failures[task_id] = AwaitedTaskFailed(task_id, status, error)
        return joined

    def _decoded(self, task_id: str, result: Any) -> Any:
        try:
            return decode_untyped(self.returns, result)
        except Undecodable as error:
            raise Reject(
                f"The result of task {task_id!r} does not fit returns=: {error}. Pass the right type, and replay."
            ) from None
