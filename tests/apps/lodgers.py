"""Gives a tenant one of everything that the dashboard shows. Every id and text of it holds its mark."""

import pytest
from pydantic import BaseModel

from postbus import Agent, Bus, Context, Message, Reject, Retry, handler
from tests.apps.newsdesk import TEAM
from tests.apps.newsroom import AGENTS, CleanUp

BROKEN: set[str] = set()  # the marks for which Cashier fails


class Note(Message):
    text: str


class Errand(Message):
    text: str


class Charge(Message):
    text: str


class Spoiled(Message):
    text: str


class Stray(Message):
    text: str


class Unserved(Message):
    text: str


class Notes(BaseModel):
    texts: list[str] = []


class Keeper(Agent[Notes]):
    @handler
    async def on_note(self, message: Note, ctx: Context) -> str:
        self.state.texts.append(await ctx.step("copy", lambda: message.text))
        ctx.spend(tokens=10, cost=0.01)
        return message.text


class Boss(Agent):
    @handler
    async def on_errand(self, message: Errand, ctx: Context) -> None:
        ctx.start(Stray(text=message.text), task_id=f"{message.text}-child", topic=f"{message.text}.stray")


class Cashier(Agent):
    @handler(retry=Retry(attempts=1))
    async def on_charge(self, message: Charge, ctx: Context) -> None:
        def charge() -> None:
            raise ConnectionError(message.text)

        await ctx.step("charge", charge, once=True)

    @handler
    async def on_spoiled(self, message: Spoiled, ctx: Context) -> None:
        if message.text in BROKEN:
            raise Reject(f"Spoiled by {message.text!r}")


class Absentee(Agent):
    @handler
    async def on_unserved(self, message: Unserved, ctx: Context) -> None: ...


class House:
    def __init__(self, dsn, bus):
        self.dsn, self.bus = dsn, bus

    async def lodge(self, tenant, mark):
        """All tenants use the mailbox 'shared' of Keeper."""
        bus = self.bus
        BROKEN.add(mark)

        async def start(name, message, **options):
            return await bus.start(message, task_id=f"{mark}-{name}", tenant=tenant, **options)

        await bus.subscribe(f"{mark}.notes", to=Keeper)
        await start("done", Note(text=mark), to=Keeper, key="shared")
        await (await start("parent", Errand(text=mark))).signal("hint", mark)
        await start("charge", Charge(text=mark))
        await start("spoiled", Spoiled(text=mark))
        await start("asks", CleanUp(path=mark))
        await start("misaddressed", Note(text=mark), topic="elsewhere")
        await bus.publish(Spoiled(text=mark), id=f"{mark}-loose", tenant=tenant)
        await bus.publish(Note(text=mark), id=f"{mark}-note", topic=f"{mark}.notes", key=mark, tenant=tenant)
        await TEAM.start(bus, mark, task_id=f"{mark}-chat", tenant=tenant)
        await (await start("paused", Stray(text=mark))).pause()
        await (await start("cancelled", Stray(text=mark))).cancel()
        async with Bus(self.dsn, agents=[Absentee]) as absent:
            await absent.start(Unserved(text=mark), task_id=f"{mark}-unserved", tenant=tenant)
        await bus.run_until_idle()


@pytest.fixture(name="house")
async def house_fixture(dsn):
    BROKEN.clear()
    async with Bus(dsn, agents=[Keeper, Boss, Cashier, *AGENTS, *TEAM.agents]) as bus:
        yield House(dsn, bus)
