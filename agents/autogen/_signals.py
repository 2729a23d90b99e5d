"""Notes between running handlers of one job, in any processes. They are the task's signals, and are never taken."""

import json
from typing import Any

from postbus._db.listener import ANSWERS
from postbus._db.watcher import Watcher
from postbus._engine.connections import Connections
from postbus.agents.autogen._delivery import Delivery
from postbus.agents.autogen._values import dumps

# An id is [task, name, how many the watcher has].
_BEYOND = """
SELECT id, found FROM unnest($1::text[]) id, LATERAL (
    SELECT array_agg(value ORDER BY position) AS found FROM postbus._signals
    WHERE task_id = id::jsonb ->> 0 AND name = id::jsonb ->> 1
) s WHERE coalesce(cardinality(found), 0) > (id::jsonb ->> 2)::integer
"""
_SEND_IF_HELD = "SELECT postbus._send_signal(task_id, $3, $4, $5) FROM postbus._deliveries WHERE id = $1 AND token = $2"


class Signals:
    def __init__(self, connections: Connections) -> None:
        self.connections = connections
        self._watcher = Watcher(connections.db, _BEYOND)
        connections.listener.add(self._hear)

    async def send(self, delivery: Delivery, name: str, id: str, value: Any) -> None:
        claim = delivery.claim
        await self.connections.db.fetch(_SEND_IF_HELD, claim.id, claim.token, name, dumps(value), id)

    async def beyond(self, delivery: Delivery, name: str, count: int) -> list[Any]:
        """All the values of that name, once there are more than `count`."""
        row = await self._watcher.wait(json.dumps([delivery.claim.task_id, name, count]))
        return [json.loads(value) for value in row["found"] or ()]

    async def so_far(self, delivery: Delivery, name: str) -> list[Any]:
        return await self.beyond(delivery, name, -1)

    async def close(self) -> None:
        await self._watcher.close()

    def _hear(self, channel: str, _: str | None) -> None:
        if channel == ANSWERS:
            self._watcher.nudge()
