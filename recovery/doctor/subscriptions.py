"""Finds and removes the subscriptions that no code declares any more.

Starting an agent only adds subscriptions, so that old and new code can run side by side. An old worker does not
declare what new code added, so the lack of a declaration proves nothing unless that code is the newer.
"""

import json
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TypeAlias

import asyncpg

from postbus._db.database import Database
from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._model.declaration import Declaration
from postbus._model.errors import NotFound

sql = Statements(__file__)

Fetch: TypeAlias = Callable[[str], Awaitable[list[asyncpg.Record]]]
Pairs: TypeAlias = frozenset[tuple[str, str]]  # topic and type
Code: TypeAlias = Mapping[str, Sequence[Pairs]]  # by agent, what each of the given buses declares


@dataclass(frozen=True)
class Stale:
    agent: str
    topic: str
    type: str | None  # None: made at run time
    key: str | None
    kept: str | None  # why the subscription must stay all the same

    def __str__(self) -> str:
        what = self.type or "any type"
        instance = "" if self.key is None else f"/{self.key}"
        return f"{what}{'' if self.topic == self.type else f' on {self.topic}'} to {self.agent}{instance}"


def declared_by(buses: Sequence[Mapping[str, Declaration]]) -> Code:
    code = defaultdict(list)
    for declarations in buses:
        for name, declaration in declarations.items():
            code[name].append(frozenset(declaration.routing.subscriptions()))
    return dict(code)


def _pairs(listed: list[list[str]]) -> Pairs:
    return frozenset((topic, type) for topic, type in listed)


class SubscriptionRecords:
    """The stored subscriptions, and what each version of the code and each worker declares."""

    def __init__(
        self, stored: list[asyncpg.Record], versions: list[asyncpg.Record], workers: list[asyncpg.Record]
    ) -> None:
        self._stored = stored
        self._workers = [(name, json.loads(handles), json.loads(declares)) for name, handles, declares in workers]
        self._first_seen: dict[str, dict[Pairs, datetime]] = defaultdict(dict)  # by agent, the oldest first
        for agent, at, subscriptions in versions:
            self._first_seen[agent].setdefault(_pairs(json.loads(subscriptions)), at)

    @classmethod
    async def read(cls, fetch: Fetch) -> "SubscriptionRecords":
        return cls(await fetch(sql.subscriptions), await fetch(sql.code_versions), await fetch(sql.workers))

    def newest_code(self) -> Code:
        """For each agent, what the latest code to appear in a worker declares."""
        return {agent: [list(versions)[-1]] for agent, versions in self._first_seen.items() if versions}

    def unhosted(self) -> list[str]:
        """The agents that have subscriptions and no running worker."""
        hosted = {agent for _, handles, _ in self._workers for agent in handles}
        return sorted({row["agent"] for row in self._stored} - hosted)

    def has_workers(self) -> bool:
        return bool(self._workers)

    def stale(self, code: Code, retired: Sequence[str] = (), *, trust_code: bool = False) -> Iterator[Stale]:
        """What `code` does not declare for its own agents, and all of the `retired` agents' subscriptions."""
        for agent, topic, type, key, created_at in self._stored:
            if agent in retired:
                yield Stale(agent, topic, type, key, self._running(agent, None))
            elif agent in code and type is not None and not any((topic, type) in pairs for pairs in code[agent]):
                kept = self._running(agent, (topic, type))
                if not kept and not trust_code and self._is_newer(agent, (topic, type), created_at, code[agent]):
                    kept = "newer code than this declares it. After a rollback, add --rolled-back."
                yield Stale(agent, topic, type, key, kept)

    def _running(self, agent: str, pair: tuple[str, str] | None) -> str | None:
        for worker, handles, declares in self._workers:
            if agent in handles and (
                pair is None or (pair in _pairs(declares[agent]) if agent in declares else pair[1] in handles[agent])
            ):
                return f"worker {worker} still declares it. Stop that worker first."
        return None

    def _is_newer(self, agent: str, pair: tuple[str, str], created_at: datetime, code: Sequence[Pairs]) -> bool:
        versions = self._first_seen[agent]
        if any(pairs not in versions for pairs in code):  # no worker has run this code yet
            return False
        seen = max(versions[pairs] for pairs in code)
        return created_at > seen or any(at > seen and pair in pairs for pairs, at in versions.items())


@dataclass(frozen=True)
class Unsubscribed:
    removed: list[Stale]
    kept: list[Stale]
    left_behind: dict[str, int]  # by agent, unfinished deliveries of types that it no longer handles


async def unsubscribe(
    db: Database, code: Code, retired: Sequence[str], *, rolled_back: bool = False, dry_run: bool = False
) -> Unsubscribed:
    async def work(connection: Connection) -> Unsubscribed:
        await (savepoint := connection.transaction()).start()
        await connection.execute(sql.lock_routing)
        known = [name for (name,) in await connection.fetch(sql.agent_names)]
        records = await SubscriptionRecords.read(connection.fetch)
        for agent in retired:
            if agent not in known and agent not in records.unhosted():
                raise NotFound(f"No agent is named {agent!r}. There are: {', '.join(known) or 'none'}.")
        stale = list(records.stale(code, retired, trust_code=rolled_back))
        removed = [each for each in stale if not each.kept]
        await connection.executemany(
            sql.delete_subscription, [(each.agent, each.topic, each.type, each.key) for each in removed]
        )
        agents = sorted({each.agent for each in removed})
        for agent in agents:
            await connection.execute(sql.trim_types, agent, [s.type for s in removed if s.agent == agent and s.type])
        left_behind = {
            row["agent"]: row["count"] for row in await connection.fetch(sql.deliveries_of_trimmed_types, agents)
        }
        if dry_run:
            await savepoint.rollback()
        return Unsubscribed(removed, [each for each in stale if each.kept], left_behind)

    return await db.transact(work)
