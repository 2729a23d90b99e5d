"""A hub's row, and the subscriptions that follow it."""

import hashlib
from uuid import uuid4

from postbus import Bus, InvalidInput
from postbus.agents.chat._protocol import hub_topic

_OPEN = """
INSERT INTO postbus._hubs AS old (key, name, task_id, session, auto_broadcast, members)
VALUES ($1, $2, $3, $4, $5, '{}')
ON CONFLICT (key, name) DO UPDATE SET session = old.session RETURNING task_id, session
"""
_CHANGE = """
UPDATE postbus._hubs SET changes = changes || $3::text, auto_broadcast = coalesce($6, auto_broadcast), members = array(
    SELECT member FROM unnest(members || $4::text[]) WITH ORDINALITY m (member, n)
    WHERE member <> ALL ($5::text[]) GROUP BY member ORDER BY min(n))
WHERE key = $1 AND name = $2 AND $3 <> ALL (changes)
"""
_MEMBERS = "SELECT members FROM postbus._hubs WHERE key = $1 AND name = $2"
_CLOSE = "DELETE FROM postbus._hubs WHERE key = $1 AND name = $2"
_SUBSCRIBED = "SELECT agent FROM postbus.subscriptions WHERE topic = $1"


class Membership:
    """The row decides. Subscriptions only carry broadcasts, and are brought in line after each change."""

    def __init__(self, bus: Bus, key: str, name: str) -> None:
        self._bus = bus
        self._key = key
        self._name = name
        self.topic = hub_topic(key, name)

    async def open(self, task_id: str | None, auto_broadcast: bool) -> str:
        """Returns the session. That of a task is always the same, so even a hub that was left is not paid twice."""
        seed = uuid4().hex if task_id is None else repr((task_id, self._key, self._name))
        session = hashlib.sha256(seed.encode()).hexdigest()[:24]
        (row,) = await self._bus.execute(_OPEN, self._key, self._name, task_id, session, auto_broadcast)
        if row["task_id"] != task_id:
            raise InvalidInput(
                f"The hub {self._name!r} with key {self._key!r} is still open with task_id={row['task_id']!r}. "
                "Enter it with that task_id to go on or to close it, or use another name or key."
            )
        return str(row["session"])

    async def change(self, call: str, add: list[str], delete: list[str], auto_broadcast: bool | None) -> None:
        await self._bus.execute(_CHANGE, self._key, self._name, call, add, delete, auto_broadcast)
        await self._subscribe_only(await self.members())

    async def members(self) -> list[str]:
        return [member for row in await self._bus.fetch(_MEMBERS, self._key, self._name) for member in row[0]]

    async def close(self) -> None:
        await self._subscribe_only([])
        await self._bus.execute(_CLOSE, self._key, self._name)

    async def _subscribe_only(self, members: list[str]) -> None:
        subscribed = {row[0] for row in await self._bus.fetch(_SUBSCRIBED, self.topic)}
        for agent in subscribed - set(members):
            await self._bus.unsubscribe(self.topic, to=agent, key=self._key)
        for agent in set(members) - subscribed:
            await self._bus.subscribe(self.topic, to=agent, key=self._key)
