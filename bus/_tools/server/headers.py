"""The headers that routes are given: the idempotency key and the trace context."""

import re
from collections.abc import Awaitable, Callable
from typing import Annotated, NamedTuple

from fastapi import Depends, Header, Request

from postbus._model import checks, trace_context
from postbus._model.addressing import tenant_id

_QUOTED = r'"((?:[^"\\]|\\.)*)"'
_PARAMETERS = rf'(?:; *[a-z*][a-z0-9_.*-]*(?:=(?:{_QUOTED}|[^;"]+))?)*'  # RFC 8941 lets any item have them


class Key(NamedTuple):
    """An id from headers, and the same with any quotes that it was sent in."""

    text: str | None = None
    as_sent: str | None = None

    def of(self, tenant: str | None) -> "Key":
        """Two tenants may well send the same key."""
        return self if tenant is None or self.text is None else Key(tenant_id(tenant, self.text))

    async def id(self, is_old: Callable[[str], Awaitable[bool]]) -> str | None:
        """Revision 0002 stored the quotes. A repeat of what it stored must find that."""
        return self.as_sent if self.as_sent and self.as_sent != self.text and await is_old(self.as_sent) else self.text


def unquoted(value: str, suffix: str = "") -> str:
    """Reads a quoted string of RFC 9110, which the pattern `suffix` may follow. Any other value stays as it is."""
    quoted = re.fullmatch(_QUOTED + suffix, value)
    return re.sub(r"\\(.)", r"\1", quoted[1]) if quoted else value


async def _idempotency_key(
    key: Annotated[
        str | None, Header(alias="Idempotency-Key", description="A repeat with it does nothing. It may be quoted.")
    ] = None,
) -> Key:
    if key is None:
        return Key()
    sent = checks.text("Idempotency-Key", key.encode("latin-1").decode(errors="surrogateescape"))
    return Key(checks.text("Idempotency-Key", unquoted(sent, _PARAMETERS)), sent)


async def _trace(
    request: Request,
    traceparent: Annotated[str | None, Header(description="A W3C trace context. A malformed one is ignored.")] = None,
    tracestate: Annotated[str | None, Header(description="Goes with the traceparent.")] = None,
) -> str | None:
    return trace_context.joined(traceparent, tracestate and ",".join(request.headers.getlist("tracestate")))


IdempotencyKey = Annotated[Key, Depends(_idempotency_key)]
Trace = Annotated[str | None, Depends(_trace)]
