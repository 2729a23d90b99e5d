"""What `authorize` says of a request."""

import enum
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Final, TypeAlias

from starlette.requests import Request
from starlette.responses import Response

from postbus._model import checks
from postbus._model.errors import InvalidInput
from postbus._operations.tokens import Holder


class AllTenants(enum.Enum):
    """Not a string, so that no tenant's name can stand for it."""

    ALL_TENANTS = enum.auto()

    def __repr__(self) -> str:
        return self.name


ALL_TENANTS: Final = AllTenants.ALL_TENANTS


@dataclass(frozen=True, kw_only=True)
class Access:
    """Who sent a request, and what they may do.

    actor   the name under which their actions go on record
    tenant  the only tenant that they reach, or ALL_TENANTS for an operator
    write   whether they may change anything
    """

    actor: str
    tenant: str | AllTenants
    write: bool = False

    def __post_init__(self) -> None:
        checks.text("actor", self.actor, checks.MAX_NAME_BYTES)
        if self.tenant is not ALL_TENANTS and not checks.tenant(self.tenant):
            raise InvalidInput(
                f"The tenant of {self.actor!r} is None. To refuse a user who has no tenant, return None from "
                "authorize. For an operator, who reaches every tenant, pass tenant=postbus.server.ALL_TENANTS."
            )
        if not isinstance(self.write, bool):
            raise InvalidInput(f"write is a {type(self.write).__name__}; pass True or False.")


Verdict: TypeAlias = Access | Response | None
Authorize: TypeAlias = Callable[[Request], Verdict | Awaitable[Verdict]]


def access_of(holder: Holder) -> Access:
    tenant = ALL_TENANTS if holder.tenant is None else holder.tenant
    return Access(actor=holder.name, tenant=tenant, write=holder.access == "write")


def holder_of(access: Access) -> Holder:
    tenant = None if access.tenant is ALL_TENANTS else access.tenant
    return Holder(access.actor, "write" if access.write else "read", tenant)
