"""Finds the deliveries that would run after newer messages or an import of their state, and so might undo those."""

from postbus._db.dsn import Connection
from postbus._db.statements import Statements

sql = Statements(__file__)

_MOST_LOCKS = 2000  # a default server has room for about 14,000 in all


async def overtaken(connection: Connection, ids: list[int], timed_out: list[str]) -> set[int]:
    """Among the dead letters, and what the time-outs of those tasks withdrew."""
    if not (ids or timed_out):
        return set()
    by_messages = await connection.fetchval(sql.overtaken, ids, timed_out)
    return {*by_messages, *await connection.fetchval(sql.older_than_imports, ids, timed_out)}


async def lock_mailboxes(connection: Connection, ids: list[int], timed_out: list[str], notices: list[int]) -> None:
    """Keeps a newer message from starting between `overtaken` and the commit. The `notices` may be withdrawn."""
    await connection.execute(sql.lock_keyed_mailboxes, ids, timed_out, notices, _MOST_LOCKS)
