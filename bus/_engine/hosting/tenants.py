"""Whose work it is that a pattern or an adapter begins through a Bus, where there is no `ctx` to say."""

from postbus._engine import logs
from postbus._model import checks
from postbus._model.errors import InvalidInput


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
