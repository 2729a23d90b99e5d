"""Keeps a tenant's token to that tenant. A route that has not said how it does so refuses such a token with 403.

The whole app depends on CLOSED. A route opens itself to tenants by taking one of these:

    tenant: Tenant          The token's tenant, or None for an operator. The route passes it to whatever it reads or
                            changes, or first calls `ownership.require_task(db, id, tenant)` or one of its kind.
    tenant: TenantFilter    For a list. The same, but an operator may choose a tenant with `?tenant=`.
    task_id: OwnTask        The path's {task_id}. Another tenant's task is a 404, like one that does not exist.
    dependencies=[NO_DATA]  In its decorator or router, if it tells nothing of the bus or its work, like a script.

A tenant that a body names goes through `chosen`.
"""

from collections.abc import Iterator
from typing import Annotated

from fastapi import Depends, HTTPException, Query, Request
from fastapi.dependencies.models import Dependant

from postbus._model import checks
from postbus._operations import ownership
from postbus._tools.server.resources import Db


def chosen(own: str | None, named: str | None) -> str | None:
    """The tenant for which a request acts. An operator may name any, and a tenant only itself."""
    if named is None:
        return own
    if own not in (None, checks.tenant(named)):
        raise HTTPException(
            403, f"Your access is to the tenant {own!r}, so you can name no other. Leave the tenant out."
        )
    return named


def with_dependencies(dependant: Dependant) -> Iterator[Dependant]:
    yield dependant
    for each in dependant.dependencies:
        yield from with_dependencies(each)


async def _tenant(request: Request) -> str | None:
    visitor = getattr(request.state, "visitor", None)  # a health probe is none
    return visitor.holder.tenant if visitor else None


Tenant = Annotated[str | None, Depends(_tenant)]
NO_DATA = Depends(_tenant)


async def _filter(
    own: Tenant, tenant: Annotated[str | None, Query(description="Only this tenant's. By default the token's.")] = None
) -> str | None:
    return chosen(own, tenant)


async def _own_task(db: Db, tenant: Tenant, task_id: str) -> str:
    await ownership.require_task(db, task_id, tenant)
    return task_id


async def _refuse_tenants_unless_open(request: Request) -> None:
    if await _tenant(request) is None:
        return
    if not any(each.call is _tenant for each in with_dependencies(request.scope["route"].dependant)):
        raise HTTPException(403, "This is about the whole bus, and your access is to one tenant. Ask as an operator.")


TenantFilter = Annotated[str | None, Depends(_filter)]
OwnTask = Annotated[str, Depends(_own_task)]
CLOSED = Depends(_refuse_tenants_unless_open)
