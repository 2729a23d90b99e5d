"""The one place where the bus reaches up into recovery. The imports wait, because recovery imports the bus."""

from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any

from postbus._db.database import Database
from postbus._model.checks import Duration
from postbus._model.declaration import Declaration

if TYPE_CHECKING:
    from postbus.recovery import Explanation, Replay
    from postbus.recovery.sweep.sweeper import Sweeper


def sweeper(db: Database, retention: float | None) -> "Sweeper":
    from postbus.recovery.sweep.sweeper import Sweeper

    return Sweeper(db, retention)


async def replay(db: Database, task_id: str, **options: Any) -> "Replay":
    from postbus.recovery.replay.deliveries import replay

    return await replay(db, task_ids=[task_id], **options)


async def replay_one(db: Database, message_id: str, agent: str, key: str) -> None:
    from postbus.recovery.replay.deliveries import replay_unless_ended

    await replay_unless_ended(db, message_id, agent, key)


async def export_state(db: Database, agent: str, keys: list[str] | None) -> dict[str, Any]:
    from postbus.recovery.rebuild.states import export_state

    return await export_state(db, agent, keys)


async def import_state(db: Database, declaration: Declaration, states: Mapping[str, Any]) -> None:
    from postbus.recovery.rebuild.states import import_states

    await import_states(db, [(declaration, states)])


async def backfill(db: Database, agent: str, since: Duration | datetime | None) -> int:
    from postbus.recovery.rebuild.backfill import backfill

    return await backfill(db, agent, since)


async def explain(db: Database, task_id: str) -> "Explanation":
    from postbus.recovery.explain.findings import explain

    return await explain(db, task_id)
