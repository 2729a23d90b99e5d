"""Lets requests in by their token or cookie, and has the routes that sign a browser in and out."""

import hashlib

from fastapi import APIRouter, Request
from starlette.responses import Response

from postbus._model.errors import DatabaseUnavailable, SchemaError
from postbus._tools.server import sign_in_page
from postbus._tools.server.access import Access, access_of
from postbus._tools.server.credentials import CHALLENGE, SESSION_SECONDS, Credentials
from postbus._tools.server.mounting import place_of
from postbus._tools.server.responses import Json, error, wants_page
from postbus._tools.server.tenancy import NO_DATA

SESSION_PATH = "/api/session"

router = APIRouter(dependencies=[NO_DATA], include_in_schema=False)


async def authorize(credentials: Credentials, request: Request) -> Access | Response:
    """The `authorize` of `postbus serve`."""
    if request.method in ("GET", "HEAD") and place_of(request).route == sign_in_page.LINK_PATH:
        return sign_in_page.form(request)  # also with a cookie, as this page takes the link's token away
    token = _token(request)
    try:
        holder = await (credentials.with_cookie(_cookie(request)) if token is None else credentials.with_token(token))
    except (DatabaseUnavailable, SchemaError) as problem:  # a 401 would sign the holder out
        return sign_in_page.outage(str(problem)) if wants_page(request) else error(503, str(problem))
    return access_of(holder) if holder else _refusal(request)


def _token(request: Request) -> str | None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


def _refusal(request: Request) -> Response:
    if wants_page(request):
        return sign_in_page.form(request)
    detail = (
        "This server needs a valid token: send the header `Authorization: Bearer TOKEN`. "
        "`postbus token create NAME` makes one."
    )
    return error(401, detail, CHALLENGE)


def _cookie_name(request: Request) -> str:
    """Browsers share cookies among a host's ports, where two servers would sign each other out."""
    return "postbus_" + hashlib.sha256(request.headers.get("host", "").encode()).hexdigest()[:8]


def _cookie(request: Request) -> str:
    return request.cookies.get(_cookie_name(request), "")


@router.get(SESSION_PATH)
async def session(request: Request) -> Json:
    return Json(request.state.visitor.holder._asdict())


@router.post(SESSION_PATH)
async def sign_in(request: Request) -> Response:
    token, credentials = _token(request), request.app.state.credentials
    if token is None:
        return _refusal(request)  # a cookie must not renew itself
    await credentials.end_session(_cookie(request))  # once its cookie is replaced, nobody could sign out of it
    response = await session(request)
    response.set_cookie(
        _cookie_name(request),
        await credentials.open_session(token),
        max_age=SESSION_SECONDS,
        httponly=True,
        samesite="strict",
        secure=request.headers.get("origin", "").startswith("https:"),
    )
    return response


@router.delete(SESSION_PATH)
async def sign_out(request: Request) -> Response:
    await request.app.state.credentials.end_session(_cookie(request))
    response = Response(status_code=204)
    response.delete_cookie(_cookie_name(request), httponly=True, samesite="strict")
    return response
