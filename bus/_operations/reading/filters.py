"""What the lists filter by: the columns, for SQLAlchemy Core, and the texts that they are compared with."""

import re

from sqlalchemy import BigInteger, ColumnElement, TableClause, column, func, table

from postbus._model import checks


def _table(name: str, *columns: str) -> TableClause:
    return table(
        name, *(column(each, BigInteger if each == "position" else None) for each in columns), schema="postbus"
    )


outbox = _table("outbox", "position", "message_id", "task_id", "type", "topic", "key", "sender", "payload")
deliveries = _table("_deliveries", "id", "message_id", "task_id", "state")
failures = _table("_failures", "delivery_id", "error")
withdrawn = _table("_withdrawn", "message_id")
unrouted = _table("_unrouted", "message_id")
tasks = _table("_tasks", "task_id", "created_at", "outcome", "result", "error", "paused_by_hand", "over_budget")
open_tasks = _table("_open_tasks", "task_id", "status")


def filter_text(what: str, value: str) -> str:
    return checks.text(what, value, 2 * checks.MAX_ID_BYTES)


def containing(search: str) -> str:
    """A LIKE pattern in which no character of `search` is special."""
    return "%" + re.sub(r"([\\%_])", r"\\\1", filter_text("The search", search)) + "%"


def start_of(text: ColumnElement[str]) -> ColumnElement[str]:
    """The part of a long text that a search looks at. In the collation "C", ILIKE folds ASCII alone, and is quick."""
    return func.left(text, 200).collate("C")
