"""Corrects a dead letter's payload. Messages never change, so a new one takes the old one's place."""

from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._model.addressing import new_id
from postbus._model.errors import NotFound

sql = Statements(__file__)


async def correct(connection: Connection, ids: list[int], message_id: str, agent: str | None, payload: str) -> None:
    """Each agent gets a message addressed to it alone, so that no other subscriber ever sees it."""
    for recipient, own_ids in await connection.fetch(sql.deliveries_by_agent, ids, message_id, agent):
        corrected_id = new_id()
        copy = await connection.fetchrow(sql.copy_message, message_id, corrected_id, payload, recipient)
        if copy is None:
            raise NotFound(f"Message {message_id!r} is gone from postbus.outbox. Discard its dead letter.")
        await connection.execute(sql.repoint_deliveries, own_ids, corrected_id)
        if copy["wants_reply"]:
            await connection.execute(sql.repoint_asks, message_id, corrected_id, copy["task_id"])
