"""Reads what has happened to the demo's tasks from the SQL views, and puts it in words."""

import json
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from postbus.agents._demo.files import printable

Query: TypeAlias = Callable[..., Awaitable[Sequence[Any]]]

_EVENTS = """
SELECT * FROM (
    SELECT message_id AS id, published_at AS at, task_id, type AS kind,
        CASE type WHEN 'demo.Manuscript' THEN to_jsonb(topic) ELSE payload END AS detail
    FROM postbus.messages WHERE type IN ('demo.Manuscript', 'demo.SentBack', 'demo.Digest', 'DeliveryFailed')
    UNION ALL
    SELECT concat(message_id, agent, failed_at), failed_at - interval '1ms', task_id, 'failure', to_jsonb(f)
    FROM postbus.failures f
    UNION ALL
    SELECT task_id, finished_at, task_id, status, 'null' FROM postbus.tasks WHERE status = 'completed'
) events WHERE task_id = ANY ($1) AND id <> ALL ($2) ORDER BY at
"""


class Event(NamedTuple):
    task_id: str
    text: str
    style: str


class Events:
    def __init__(self, query: Query, task_ids: list[str]) -> None:
        self.completed = 0
        self._query = query
        self._task_ids = task_ids
        self._seen: list[str] = []

    async def new(self) -> list[Event]:
        rows = await self._query(_EVENTS, self._task_ids, self._seen)
        self._seen += [row["id"] for row in rows]
        self.completed += sum(row["kind"] == "completed" for row in rows)
        return [Event(row["task_id"], *_in_words(row["kind"], json.loads(row["detail"]))) for row in rows]


def _in_words(kind: str, detail: Any) -> tuple[str, str]:
    match kind:
        case "demo.Manuscript":
            return f"Router picks the {detail.rpartition('.')[2]} path", ""
        case "demo.SentBack":
            return f"Reviewer sends draft {detail['number']} back: {'; '.join(detail['objections'])}", "yellow"
        case "demo.Digest" if detail["drafts"]:
            return f"Reviewer approves draft {detail['drafts']}", ""
        case "demo.Digest":
            return f"Copyist {'outlines' if detail['kind'] == 'reference' else 'quotes'} it", ""
        case "failure" if detail["crashed"]:
            return f"The sweeper frees {_agent(detail)}'s delivery for the worker that is left", "cyan"
        case "failure":
            error = " ".join(printable(detail["error"]).split())  # it may quote a model's server
            return f"{_agent(detail)} fails attempt {detail['attempt']}: {error}", "yellow"
        case "DeliveryFailed":
            return f"{_agent(detail)}'s delivery is now a dead letter", "red"
        case _:
            return "Coordinator joins the parts: completed", "green"


def _agent(detail: dict[str, str]) -> str:
    return detail["agent"].removeprefix("demo.")
