"""A worker for tests/apps/newsroom.py, and the jobs that the dashboard's tests look at."""

import asyncio

import pytest

from postbus import Bus, Message
from postbus.agents.chat import Participant
from postbus.agents.teams import MaxTurns, RoundRobinTeam
from tests.apps.newsroom import AGENTS, FAULTS, GATES, CleanUp, InvoiceDue, ReportRequested
from tests.support import running


class Parrot(Participant):
    async def reply(self, history, ctx):
        return f"You said: {history[-1].text}"


class Unwanted(Message):
    pass


TEAM = RoundRobinTeam("desk", [Parrot, "Maintainer"], stop=MaxTurns(2))


class Newsdesk:
    """Each method starts a task, and returns it once it has the status that it will keep."""

    def __init__(self, bus, sql):
        self.bus = bus
        self._sql = sql

    async def until(self, task, status):
        await self._sql.until_count(f"tasks WHERE task_id = $id${task.id}$id$ AND status = '{status}'", 1)
        return task

    async def report(self, task_id, status="completed", sections=("summary",), review=False, **options):
        message = ReportRequested(title=task_id, sections=list(sections), review=review)
        return await self.until(await self.bus.start(message, task_id=task_id, **options), status)

    async def failed(self, task_id, error, **options):
        FAULTS[task_id] = error
        return await self.report(task_id, "failed", ["summary", task_id], **options)

    async def writing(self, task_id):
        GATES[task_id] = asyncio.Event()
        return await self.report(task_id, "running", [task_id])

    async def in_review(self, task_id):
        return await self.report(task_id, "waiting", review=True)

    async def in_doubt(self, task_id):
        FAULTS["charge"] = "the bank hung up"
        return await self.until(await self.bus.start(InvoiceDue(amount=5), task_id=task_id), "failed")

    async def asking(self, task_id, path):
        return await self.until(await self.bus.start(CleanUp(path=path), task_id=task_id), "waiting")

    async def chatting(self, task_id, text):
        return await self.until(await TEAM.start(self.bus, text, task_id=task_id), "waiting")

    async def unrouted(self, task_id):
        return await self.until(await self.bus.start(Unwanted(), task_id=task_id), "stalled")


@pytest.fixture(name="desk")
async def desk_fixture(dsn, sql):
    FAULTS.clear()
    GATES.clear()
    async with running(Bus(dsn, agents=[*AGENTS, *TEAM.agents])) as bus:
        yield Newsdesk(bus, sql)
        for gate in GATES.values():
            gate.set()
