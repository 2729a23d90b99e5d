"""The one document behind every page, and its scripts and styles."""

from pathlib import Path

from fastapi import APIRouter, Request, Response
from starlette.responses import FileResponse
from starlette.staticfiles import StaticFiles

from postbus._tools.server.tenancy import NO_DATA

# The pages are at one level, so that the document's relative addresses hold for each. assets/main.js has the same list.
PAGES = ("", "tasks", "task", "dead-letters", "approvals", "history", "map", "workers")
SHOWN = 32_000  # characters of a stored value or a question. The rest is a download.

_FOLDER = Path(__file__).parent
_ASSETS = StaticFiles(directory=_FOLDER / "assets")

router = APIRouter(dependencies=[NO_DATA])


async def page() -> Response:
    return FileResponse(_FOLDER / "index.html")


for _name in PAGES:
    router.add_api_route(f"/{_name}", page, methods=["GET", "HEAD"])


@router.get("/assets/{name}")
async def asset(request: Request, name: str) -> Response:
    response = await _ASSETS.get_response(name, request.scope)
    # The browser keeps the file but asks about it each time, so that an upgrade shows at once.
    response.headers["Cache-Control"] = "private, no-cache"
    return response
