"""The dashboard: plain ES modules in assets/, and the private routes that feed them."""

from fastapi import APIRouter

from postbus._tools.server.dashboard import _pages, _routes

router = APIRouter(include_in_schema=False)
router.include_router(_pages.router)
router.include_router(_routes.router)
