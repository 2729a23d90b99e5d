"""Answers one handler's wait for a signal."""

from postbus._db.database import Database
from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._model import checks
from postbus._model.addressing import new_id
from postbus._model.errors import PostbusError
from postbus._model.json_text import json_value

sql = Statements(__file__)


async def answer_wait(db: Database, delivery_id: int, step: str, value: str) -> None:
    """`value` is JSON text. A wait that is over refuses it, where a plain signal would queue and answer the next."""
    checks.text("The step", step, 8 * checks.MAX_ID_BYTES)
    text = json_value("The value", value)

    async def send(connection: Connection) -> None:
        await connection.execute(sql.lock_answers, delivery_id)
        if not await connection.fetchval(sql.signal_if_open, delivery_id, step, text, new_id()):
            raise PostbusError("Nothing was sent: this wait has been answered, or has ended.")

    await db.transact(send)
