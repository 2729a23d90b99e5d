"""Whose agents and messages a call means. AutoGen's own calls have no argument for that, so it goes by context."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from postbus import Conflict
from postbus._engine.hosting import acting_tenant

_chosen: ContextVar[str | None] = ContextVar("postbus_autogen_tenant", default=None)


def current_tenant() -> str | None:
    """The tenant for which the running handler, tool, factory or make_team works."""
    return meant_tenant() or None


@contextmanager
def for_tenant(tenant: str | None) -> Iterator[None]:
    """Inside it, every call on a DurableRuntime is for that tenant. None changes nothing."""
    outer = _chosen.set(meant_tenant(tenant) or None)
    try:
        yield
    finally:
        _chosen.reset(outer)


def meant_tenant(given: str | None = None) -> str:
    """Empty for none."""
    return acting_tenant(given) if given is not None else acting_tenant() or _chosen.get() or ""


def taken_by_another(what: str, id: str) -> Conflict:
    return Conflict(
        f"The {what} {id!r} is in use with another tenant, or with none. Pass the tenant that it began with, or "
        "choose another id: ids are unique across tenants."
    )
