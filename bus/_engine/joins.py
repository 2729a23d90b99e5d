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

_MOST_REPEATS = 50  # of a join that waits for nothing, straight after another


@dataclass(frozen=True)
class JoinedTasks(Generic[T]):
    """How the tasks stood when `ctx.join` returned. Each is in one of the three, in the order in which it was given."""

    results: dict[str, T]
    failures: dict[str, TaskFailed]  # failed, cancelled or timed out, or left with nothing but dead letters
    pending: list[str]
    time_left: float | None = None  # of its timeout, in seconds, for the next join of a loop. A pause uses none.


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
            return JoinedTasks({}, {}, [], self.timeout)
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
        is_in_a_row = (entry.follows or "").startswith("join:") and not (entry.status == "timed_out" and self.timeout)
        if is_in_a_row and branch.count(("join", digest, entry.result)) > _MOST_REPEATS:
            raise Reject(
                f"ctx.{self.method} was called over {_MOST_REPEATS} times for the same tasks, with the same result. "
                "In a loop, join what is `pending`, and stop when no `time_left` remains."
            )
        time_left = None if entry.result_type is None else max(float(entry.result_type), 0)
        return self._joined({task_id: ending for task_id, *ending in json.loads(entry.result)}, time_left)

    def _joined(self, endings: dict[str, list[Any]], time_left: float | None) -> JoinedTasks[Any]:
        joined: JoinedTasks[Any] = JoinedTasks({}, {}, [], time_left)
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
