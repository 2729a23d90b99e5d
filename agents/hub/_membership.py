"""A hub's row, and the subscriptions that follow it."""

import asyncio
import hashlib
from uuid import uuid4

from postbus import Bus, InvalidInput, PostbusError
from postbus.agents.chat._protocol import hub_topic

_OPEN = """
INSERT INTO postbus._chat_hubs AS old (key, name, task_id, session, auto_broadcast, members)
VALUES ($1, $2, $3, $4, $5, '{}')
ON CONFLICT (key, name) DO UPDATE SET session = old.session RETURNING task_id, session
"""
# Waits for the replies that have read the members and have yet to commit.
_ALONE = "WITH alone AS (SELECT pg_advisory_xact_lock(hashtext('postbus.hubs'), hashtext($1)))"
_CHANGE = f"""{_ALONE}
UPDATE postbus._chat_hubs SET changes = changes || $3::text, auto_broadcast = coalesce($6, auto_broadcast), members = array(
    SELECT member FROM unnest(members || $4::text[]) WITH ORDINALITY m (member, n)
    WHERE member <> ALL ($5::text[]) GROUP BY member ORDER BY min(n))
FROM alone WHERE key = $1 AND name = $2 AND $3 <> ALL (changes)
"""
_MEMBERS = "SELECT members FROM postbus._chat_hubs WHERE key = $1 AND name = $2"
_STANDING = "SELECT members, $3 = ANY (changes) FROM postbus._chat_hubs WHERE key = $1 AND name = $2"
_CLOSE = f"{_ALONE} DELETE FROM postbus._chat_hubs USING alone WHERE key = $1 AND name = $2"
_SUBSCRIBED = "SELECT agent FROM postbus.subscriptions WHERE topic = $1"


class Membership:
    """The row decides. Subscriptions only carry broadcasts, and are brought in line after each change."""

    def __init__(self, bus: Bus, key: str, name: str) -> None:
        self._bus = bus
        self._key = key
        self._name = name
        self._changing = asyncio.Lock()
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
        async with self._changing:
            await self._bus.execute(_CHANGE, self._key, self._name, call, add, delete, auto_broadcast)
            await self._subscribe_only(await self.present())

    async def has_hearers(self, call: str) -> bool:
        """A broadcast to nobody is noted, or a program that starts again would send it to those who came later."""
        members, was_to_nobody = await self._standing(call)
        if not members:
            await self.change(call, [], [], None)
        return bool(members) and not was_to_nobody

    async def present(self) -> list[str]:
        """The members of a hub that must be open."""
        return (await self._standing(""))[0]

    async def members(self) -> list[str]:
        return [member for row in await self._bus.fetch(_MEMBERS, self._key, self._name) for member in row[0]]

    async def close(self) -> None:
        async with self._changing:
            await self._subscribe_only([])
            await self._bus.execute(_CLOSE, self._key, self._name)

    async def _standing(self, call: str) -> tuple[list[str], bool]:
        for members, was_made in await self._bus.fetch(_STANDING, self._key, self._name, call):
            return members, was_made
        raise PostbusError(
            f"The hub {self._name!r} with key {self._key!r} was closed by another block or program that entered it. "
            "Give each its own name or key."
        )

    async def _subscribe_only(self, members: list[str]) -> None:
        subscribed = {row[0] for row in await self._bus.fetch(_SUBSCRIBED, self.topic)}
        for agent in subscribed - set(members):
            await self._bus.unsubscribe(self.topic, to=agent, key=self._key)
        for agent in set(members) - subscribed:
            await self._bus.subscribe(self.topic, to=agent, key=self._key)
