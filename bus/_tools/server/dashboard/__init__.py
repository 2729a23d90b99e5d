"""The dashboard: plain ES modules in assets/, and the private routes that feed them and change with them."""

from fastapi import APIRouter

from postbus._tools.server.dashboard import dead_letters, overview, pages, task, waits

router = APIRouter()
router.include_router(pages.router)
for _module in (overview, task, waits, dead_letters):
    router.include_router(_module.router, prefix="/dashboard")
