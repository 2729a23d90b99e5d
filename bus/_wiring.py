"""The one place where the bus reaches up into recovery. The imports wait, because recovery imports the bus."""

from typing import TYPE_CHECKING, Any

from postbus._storage.database import Database

if TYPE_CHECKING:
    from postbus.recovery import Explanation, Replay
    from postbus.recovery._sweeper import Sweeper


def sweeper(db: Database) -> "Sweeper":
    from postbus.recovery._sweeper import Sweeper

    return Sweeper(db)


async def replay(db: Database, task_id: str, **options: Any) -> "Replay":
    from postbus.recovery._replay import replay

    return await replay(db, task_ids=[task_id], **options)


async def explain(db: Database, task_id: str) -> "Explanation":
    from postbus.recovery._explain import explain

    return await explain(db, task_id)
