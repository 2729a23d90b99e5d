"""The request headers that routes read."""

from typing import Annotated

from fastapi import Depends, Header

from postbus._model import checks


async def _idempotency_key(
    key: Annotated[str | None, Header(alias="Idempotency-Key", description="A repeat with it does nothing.")] = None,
) -> str | None:
    if key is None:
        return None
    return checks.text("Idempotency-Key", key.encode("latin-1").decode(errors="surrogateescape"))


IdempotencyKey = Annotated[str | None, Depends(_idempotency_key)]
TraceParent = Annotated[str | None, Header(description="A W3C trace context. A malformed one is ignored.")]
