"""Asks `authorize` who sent a request, and asks again while the request stays open."""

import inspect
import logging
from dataclasses import dataclass
from math import inf
from time import monotonic

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from postbus._model.errors import DatabaseUnavailable, InvalidInput
from postbus._tools.server.access import Access, Authorize, Verdict, holder_of

log = logging.getLogger("postbus")


class AccessEnded(HTTPException):
    def __init__(self, challenge: str | None = None) -> None:
        headers = {"WWW-Authenticate": challenge} if challenge else None
        super().__init__(401, "Your access was revoked, changed or ran out while this request was open.", headers)


@dataclass(frozen=True)
class Authority:
    authorize: Authorize
    ask_every: float = 0  # seconds for which an answer holds in an open request
    longest_visit: float = inf  # seconds after which a request's access ends in any case

    async def ask(self, request: Request) -> Verdict:
        verdict: object
        if inspect.iscoroutinefunction(self.authorize):
            verdict = self.authorize(request)
        else:
            verdict = await run_in_threadpool(self.authorize, request)
        if inspect.isawaitable(verdict):
            verdict = await verdict
        if not isinstance(verdict, Access | Response | None):
            raise InvalidInput(
                f"authorize returned a {type(verdict).__name__}. Return postbus.server.Access(actor=..., tenant=...) "
                "to let the request in, None to refuse it, or a Response, such as a redirect to your sign-in."
            )
        return verdict


class Visitor:
    """Who sent a request. Routes find it in `request.state.visitor`."""

    def __init__(self, authority: Authority, request: Request, access: Access) -> None:
        self.holder = holder_of(access)
        self._authority = authority
        self._request = request
        self._access = access
        self._came_at = self._asked_at = monotonic()
        self._verdict: Verdict | HTTPException = access

    async def check(self, unless_within: float = 0) -> None:
        """A route that stays open calls it before it hands out anything more.

        Raises AccessEnded, or DatabaseUnavailable while `authorize` answers 503.
        """
        if monotonic() - self._came_at >= self._authority.longest_visit:
            raise AccessEnded
        if monotonic() - self._asked_at >= max(unless_within, self._authority.ask_every):
            self._verdict = await self._ask_again()
            self._asked_at = monotonic()
        match self._verdict:
            case Response(status_code=503) | HTTPException(status_code=503):
                raise DatabaseUnavailable("The server cannot check your access now. Try again.")
            case Response(headers=headers):
                raise AccessEnded(headers.get("www-authenticate"))
            case verdict if verdict != self._access:
                raise AccessEnded

    async def _ask_again(self) -> Verdict | HTTPException:
        try:
            return await self._authority.ask(self._request)
        except HTTPException as refusal:
            return refusal
        except Exception:
            log.warning("Ended an open request of %r, as authorize raised.", self.holder.name, exc_info=True)
            return None
