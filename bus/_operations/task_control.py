"""What people do to a task while it runs: cancel it, pause it, resume it, change its budget."""

from postbus._db.database import Database
from postbus._db.dsn import Connection
from postbus._model.errors import InvalidInput, NotFound, PostbusError
from postbus._model.policies import Budget, money

_LOG = "INSERT INTO postbus._task_log (task_id, event, detail) VALUES ($1, $2, $3)"
_PAUSE = """
UPDATE postbus._tasks SET paused_by_hand = $2 WHERE task_id = $1 AND outcome IS NULL AND paused_by_hand <> $2
RETURNING true
"""
# Messages are counted only under a budget, so a first budget starts from what is stored.
_SET_BUDGET = """
UPDATE postbus._tasks t SET max_messages = coalesce($2, max_messages), max_tokens = coalesce($3, max_tokens),
    max_cost = coalesce($4, max_cost),
    spent_messages = CASE WHEN max_messages IS NOT NULL OR $2::bigint IS NULL THEN spent_messages ELSE (
        SELECT 1 + count(*) FROM postbus.outbox m
        WHERE m.task_id = t.task_id AND sender <> 'postbus' AND message_id <> 'postbus.start:' || t.task_id) END
WHERE task_id = $1 RETURNING true
"""


def no_such_task(task_id: str) -> NotFound:
    return NotFound(f"There is no task {task_id!r}. `postbus tasks` lists them.")


async def status(db: Database, task_id: str) -> str:
    found: str | None = await db.value("SELECT status FROM postbus.tasks WHERE task_id = $1", task_id)
    if found is None:
        raise no_such_task(task_id)
    return found


async def cancel(db: Database, task_id: str) -> bool:
    await status(db, task_id)
    ended: bool = await db.value("SELECT postbus._set_outcome($1, 'cancelled', NULL, NULL)", task_id)
    # Should this process die here, the sweeper withdraws the rest.
    while await db.value("SELECT postbus._withdraw_task_batch($1)", task_id, deadline=60):
        pass
    return ended


async def pause(db: Database, task_id: str) -> bool:
    await _set_pause(db, task_id, True)
    return await status(db, task_id) == "paused"


async def resume(db: Database, task_id: str) -> bool:
    changed = await _set_pause(db, task_id, False)
    await status(db, task_id)
    if await db.value("SELECT over_budget AND outcome IS NULL FROM postbus._tasks WHERE task_id = $1", task_id):
        raise PostbusError(
            f"Task {task_id!r} stays paused because its budget is spent. "
            "Raise it with `postbus budget` or task.set_budget."
        )
    return changed


async def _set_pause(db: Database, task_id: str, paused: bool) -> bool:
    async def change(connection: Connection) -> bool:
        if not await connection.fetchval(_PAUSE, task_id, paused):
            return False
        await connection.execute(_LOG, task_id, "paused" if paused else "resumed", None)
        await connection.execute("SELECT postbus._apply_pause($1)", task_id)
        return True

    return await db.transact(change)


async def set_budget(db: Database, task_id: str, budget: Budget) -> None:
    if not isinstance(budget, Budget) or budget == Budget():
        raise InvalidInput("The budget names no limit; pass a Budget with messages, tokens or cost.")
    limits = {name: value for name, value in vars(budget).items() if value is not None}
    cost = None if budget.cost is None else money("cost", budget.cost)

    async def change(connection: Connection) -> None:
        if not await connection.fetchval(_SET_BUDGET, task_id, budget.messages, budget.tokens, cost):
            raise no_such_task(task_id)
        await connection.execute(_LOG, task_id, "budget set", ", ".join(f"{n} {v}" for n, v in limits.items()))
        await connection.execute("SELECT postbus._apply_pause($1)", task_id)

    await db.transact(change)
