"""A web service that writes reports for its customers, with Postbus mounted in it.

    uvicorn --app-dir examples service:app
    curl -u ada:ada-secret localhost:8000/reports --json '{"title": "Q3"}'
    curl -u ada:ada-secret -N localhost:8000/postbus/api/tasks/ID/events

The first answer has the address of the events. Kill the service in mid-report and start it again: the report goes on.
Bob gets a 404 for Ada's report. Each has a dashboard of their own at http://localhost:8000/postbus/.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, NamedTuple

import asyncpg
from database import database_url
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.security import HTTPBasic
from pydantic import BaseModel

from postbus import Agent, Bus, Context, Message, handler
from postbus.server import Access, create_app

SECTIONS = ("summary", "sales", "costs", "risks", "outlook")


class ReportRequested(Message):
    title: str


async def write(title: str, section: str) -> str:
    await asyncio.sleep(1)  # stands in for a model
    return f"The {section} of {title}."


class Reporter(Agent):
    @handler
    async def on_request(self, message: ReportRequested, ctx: Context) -> None:
        texts = []
        for section in SECTIONS:
            texts.append(await ctx.step(section, write, message.title, section))
            ctx.progress(f"{len(texts)} of {len(SECTIONS)} sections")
        ctx.complete(" ".join(texts))


class User(NamedTuple):
    name: str
    customer: str
    password: str


USERS = {"ada": User("ada", "acme", "ada-secret"), "bob": User("bob", "globex", "bob-secret")}


async def current_user(request: Request) -> User:
    """Stands in for your own sign-in."""
    given = await HTTPBasic()(request)
    user = USERS.get(given.username) if given else None
    if not (given and user and secrets.compare_digest(given.password.encode(), user.password.encode())):
        raise HTTPException(401, "Wrong name or password.", {"WWW-Authenticate": "Basic"})
    return user


async def authorize(request: Request) -> Access:
    user = await current_user(request)
    return Access(actor=user.name, tenant=user.customer)  # read-only: jobs begin at /reports alone


dsn = database_url()
bus = Bus(dsn, agents=[Reporter])


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with bus, asyncpg.create_pool(dsn, min_size=1) as app.state.pool:
        await bus.migrate()
        await app.state.pool.execute(
            "CREATE TABLE IF NOT EXISTS reports (customer text, title text, task_id text, UNIQUE (customer, title))"
        )
        worker = asyncio.create_task(bus.run())  # or, in processes of its own: postbus worker service:bus
        yield
        bus.stop()
        await worker


app = FastAPI(lifespan=lifespan)
app.mount("/postbus", create_app(bus, authorize=authorize))


class NewReport(BaseModel):
    title: str


@app.post("/reports", status_code=201)
async def order_report(report: NewReport, user: Annotated[User, Depends(current_user)]) -> dict[str, str]:
    try:
        # The job and the row commit together, or neither exists.
        async with app.state.pool.acquire() as connection, connection.transaction():
            task = await bus.start(ReportRequested(title=report.title), tenant=user.customer, session=connection)
            await connection.execute("INSERT INTO reports VALUES ($1, $2, $3)", user.customer, report.title, task.id)
    except asyncpg.UniqueViolationError:
        raise HTTPException(409, "You already have a report of that title.") from None
    return {"task_id": task.id, "events": f"/postbus/api/tasks/{task.id}/events"}
