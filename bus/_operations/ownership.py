"""Whether a task is a tenant's. What is not is missing to that tenant. A `tenant` of None reaches everything."""

from collections.abc import Sequence

from postbus._db.database import Database
from postbus._db.statements import Statements
from postbus._model import checks
from postbus._model.errors import no_such_task

sql = Statements(__file__)


async def tenants_of_tasks(db: Database, task_ids: Sequence[str]) -> dict[str, str]:
    """Of those that exist. It is empty for a task of no tenant."""
    return dict(map(tuple, await db.fetch(sql.tenants_of_tasks, task_ids))) if task_ids else {}


async def reaches_task(db: Database, task_id: str, tenant: str | None) -> bool:
    return tenant is None or await db.value(sql.tenant_of_task, checks.text("The task id", task_id)) == tenant


async def require_task(db: Database, task_id: str, tenant: str | None) -> None:
    if not await reaches_task(db, task_id, tenant):
        raise no_such_task(task_id)
