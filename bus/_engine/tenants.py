"""Whose work it is that a handler begins or reaches through a Bus, where there is no `ctx` to say."""

from types import EllipsisType
from typing import Protocol

from postbus._db.statements import Statements
from postbus._engine import logs
from postbus._engine.connections import Connections
from postbus._model import checks
from postbus._model.errors import InvalidInput, Reject
from postbus._model.rows import MessageRow

sql = Statements(__file__)


class _Bus(Protocol):
    async def _ready(self) -> Connections: ...


def acting_tenant(given: str | None = None) -> str:
    """That of the running handler, or else the given one. Empty for none."""
    tenant, claim = checks.tenant(given), logs.delivery.get()
    if claim is None or not claim.tenant:
        return tenant
    if tenant not in ("", claim.tenant):
        raise InvalidInput(
            f"This handler works for the tenant {claim.tenant!r}, so it cannot act for {tenant!r}. "
            "Leave tenant= out: it is inherited."
        )
    return claim.tenant


def reached_tenant(given: str | EllipsisType) -> str | None:
    """The only tenant whose tasks a call reaches, or None for all. A user's missing tenant must not pass for all."""
    if not isinstance(given, str | EllipsisType):
        raise InvalidInput(
            f"tenant is {given!r}. Refuse a user who has no tenant, or leave tenant= out to reach every tenant."
        )
    return acting_tenant(None if given is ... else given) or None


def inheriting(rows: list[MessageRow]) -> list[MessageRow]:
    """The rows, with the tenant of the running handler, which has one."""
    return [row._replace(tenant=acting_tenant(row.tenant)) for row in rows]


async def refuse_erased_handler(bus: _Bus) -> None:
    """A Bus knows nothing of a handler's claim, so one that outlasts its tenant's erasure could write through it."""
    claim = logs.delivery.get()
    if claim and claim.tenant and await (await bus._ready()).db.value(sql.was_erased, claim.message_id, claim.tenant):
        raise Reject(f"Nothing was begun: this handler works for the tenant {claim.tenant!r}, which has been erased.")
