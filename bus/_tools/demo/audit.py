"""Checks in SQL that every count is what the bus promises, in spite of the kill and the outage."""

from collections.abc import Awaitable, Callable
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

from postbus._db.statements import Statements
from postbus.agents._demo.workshop import INDEXER_ATTEMPTS

sql = Statements(__file__)


@dataclass(frozen=True)
class Injected:
    """The faults that the demo injected, in the order of the parameters of `checks`."""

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


async def audit(fetch: Callable[..., Awaitable[list[Any]]], injected: Injected) -> list[Check]:
    return [Check(**row) for row in await fetch(sql.checks, *astuple(injected), INDEXER_ATTEMPTS)]
