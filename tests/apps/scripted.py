"""Agents that do what each message's script says, and note what they did in a file that no crash rolls back."""

import asyncio
import os
import sys
import time
from pathlib import Path

from pydantic import BaseModel
from sqlalchemy import text

from postbus import Agent, Bus, Context, Message, Retry, handler

TABLES = "CREATE TABLE ledger (name text, pid integer); CREATE TABLE account AS SELECT 0 AS balance"


class Errand(Message):
    name: str
    script: str = ""  # methods of Actions, separated by spaces


class Receipt(Message):
    name: str
    pid: int


class Book(BaseModel):
    names: list[str] = []


class Actions:
    def __init__(self, name, ctx):
        self._name = name
        self._ctx = ctx
        self._folder = Path(os.environ["TEST_FOLDER"])

    async def follow(self, script):
        self._note("began")
        try:
            for action in script.split():
                await getattr(self, action)()
        except asyncio.CancelledError:
            self._note("cancelled")
            raise
        self._note("ended")

    async def pause(self):
        self._note("paused")
        while not self._is_released():
            await asyncio.sleep(0.02)

    async def block(self):
        self._note("paused")
        while not self._is_released():
            time.sleep(0.02)

    async def resist(self):
        """Pauses, and ignores cancellation."""
        while not self._is_released():
            try:
                await self.pause()
            except asyncio.CancelledError:
                self._note("resisted")

    async def step(self):
        await self._ctx.step("paid_call", self._paid_call)
        self._note("stepped")

    async def publish(self):
        self._ctx.publish(Receipt(name=self._name, pid=os.getpid()))

    async def flush(self):
        await self._ctx.flush()

    async def insert(self):
        await (await self._ctx.session()).execute(
            text("INSERT INTO ledger VALUES (:name, :pid)"), {"name": self._name, "pid": os.getpid()}
        )

    async def deposit(self):
        """Locks the account's one row until the handler ends."""
        await (await self._ctx.session()).execute(text("UPDATE account SET balance = balance + 1"))

    async def fail(self):
        raise RuntimeError(f"failed in {os.getpid()}")

    async def exit(self):
        os._exit(1)

    async def exit_in_child(self):
        async def child():
            sys.exit(3)

        await asyncio.gather(child())

    async def _paid_call(self):
        self._note("paid")
        return os.getpid()

    def _is_released(self):
        gates = (f"go.{name}.{pid}" for name in (self._name, "all") for pid in (os.getpid(), "all"))
        return any((self._folder / gate).exists() for gate in gates)

    def _note(self, event):
        with (self._folder / "notes").open("a") as notes:
            notes.write(f"{event} {self._name} {os.getpid()}\n")


class Clerk(Agent[Book]):
    """It has one attempt, so an attempt that is charged wrongly shows as a dead letter."""

    @handler(retry=Retry(attempts=1))
    async def on_errand(self, message: Errand, ctx: Context):
        self.state.names.append(message.name)
        await Actions(message.name, ctx).follow(message.script)

    @handler(topic="urgent", retry=Retry(attempts=1), timeout=3)
    async def on_urgent_errand(self, message: Errand, ctx: Context):
        await self.on_errand(message, ctx)


class Filer(Agent):
    @handler
    async def on_receipt(self, message: Receipt, ctx: Context):
        pass


bus = Bus(agents=[Clerk, Filer])
