"""The dashboard: plain ES modules in assets/, and the private routes that feed them and change with them."""

from fastapi import APIRouter

from postbus._tools.server.dashboard import charts, overview, pages, task
from postbus._tools.server.dashboard.people import history, waits
from postbus._tools.server.dashboard.repairs import dead_letters

router = APIRouter()
router.include_router(pages.router)
for _module in (overview, charts, task, waits, history, dead_letters):
    router.include_router(_module.router, prefix="/dashboard")
