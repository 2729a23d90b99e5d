"""Checks in SQL that every count is what the bus promises, in spite of the kill and the outage."""

from dataclasses import dataclass
from typing import NamedTuple

from postbus.agents._demo.events import Query
from postbus.agents._demo.workshop import INDEXER_ATTEMPTS


@dataclass(frozen=True)
class Story:
    """What the demo did."""

    task_ids: list[str]
    interrupted_task: str
    killed_worker: str
    killed_pid: int
    replayed_task: str


class Check(NamedTuple):
    label: str
    found: int
    expected: int

    @property
    def holds(self) -> bool:
        return self.found == self.expected


async def audit(query: Query, story: Story) -> list[Check]:
    async def count(view: str, condition: str = "true", *arguments: object) -> int:
        sql = f"SELECT count(*) FROM postbus.{view} WHERE task_id = ANY ($1) AND {condition}"
        return int((await query(sql, story.task_ids, *arguments))[0][0])

    tasks = len(story.task_ids)
    articles = await count("messages", "topic = 'demo.path.article'")
    drafts = articles + await count("messages", "type = 'demo.SentBack'")
    unfinished = sum([await count(view) for view in ("pending", "dead_letters", "withdrawn", "unrouted")])
    indexer = "task_id = $2 AND agent = 'demo.Indexer'"
    return [
        Check("tasks completed", await count("tasks", "status = 'completed'"), tasks),
        Check(
            "drafts: one for each article, one for each that was sent back",
            await count("messages", "type = 'demo.Draft'"),
            drafts,
        ),
        # A text is submitted and routed, and has a digest and keywords. Two agents get the routed one.
        Check(
            "messages: none lost, none doubled",
            await count("messages", "type LIKE 'demo.%'"),
            4 * tasks + 2 * drafts - articles,
        ),
        Check(
            "deliveries handled, each once",
            await count("handled", "agent LIKE 'demo.%'"),
            5 * tasks + 2 * drafts - articles,
        ),
        Check("deliveries pending, dead, withdrawn or unrouted", unfinished, 0),
        Check(
            "hung delivery taken from the killed worker",
            await count(
                "failures", f"{indexer} AND crashed AND worker = $3", story.interrupted_task, story.killed_worker
            ),
            1,
        ),
        Check(
            "finished by the other worker, with the step that the killed one stored",
            await count(
                "handled h",
                f"""{indexer} AND worker <> $3 AND EXISTS (
                    SELECT FROM postbus.messages m WHERE m.task_id = h.task_id AND type = 'demo.Keywords'
                        AND payload ->> 'picked_by' = $4)""",
                *(story.interrupted_task, story.killed_worker, str(story.killed_pid)),
            ),
            1,
        ),
        Check(
            "failed attempts still on record after the replay",
            await count("failures", f"{indexer} AND NOT crashed", story.replayed_task),
            INDEXER_ATTEMPTS,
        ),
    ]
