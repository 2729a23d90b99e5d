"""A job with each kind of commit: steps, a request and its reply, a sleep, a message, and SQL in a session."""

import asyncio

from sqlalchemy import text

from postbus import Agent, Bus, Context, Message, handler
from tests.support.jobs import Go, Note
from tests.support.kills import note

TABLE = "CREATE TABLE filed (task_id text)"


class Approved(Message):
    text: str


async def call(name):
    note(name)
    return name


class Author(Agent):
    @handler
    async def on_go(self, message: Go, ctx: Context):
        draft = await ctx.step("draft", call, "draft")
        verdict = await ctx.ask(Note(text=draft), to=Editor)
        await ctx.sleep(0.01)
        ctx.publish(Approved(text=await ctx.step("polish", call, f"polish {verdict}")))

    @handler
    async def on_approved(self, message: Approved, ctx: Context):
        await (await ctx.session()).execute(text("INSERT INTO filed VALUES (:id)"), {"id": ctx.task_id})
        ctx.complete(message.text)

    @handler(topic="careless")
    async def on_careless_go(self, message: Go, ctx: Context):
        await call("unprotected")
        ctx.complete(await ctx.step("protected", call, "protected"))

    @handler(topic="idle")
    async def on_idle_go(self, message: Go, ctx: Context):
        await asyncio.Future()


class Editor(Agent):
    @handler(topic="edit")
    async def on_note(self, message: Note, ctx: Context) -> str:
        return await ctx.step("review", call, "review")


bus = Bus(agents=[Author, Editor])


async def main():
    async with bus:
        await bus.run()


async def broken():
    raise RuntimeError("no worker here")
