"""What the workload's messages and agents have in common."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from random import Random
from typing import Any

from sqlalchemy import column, table

from postbus import Agent, Context, Message, Retry
from postbus._tools.chaos.journal import Journal

RETRY = Retry(attempts=5, delay=0.05)
_RECEIPT = table("receipts", column("message_id"), schema="chaos").insert()


class Scripted(Message):
    pause: float = 0  # how long its handler works
    fails: int = 0  # how many attempts raise, after they have made their effects


class Journaling(Agent):
    def __init__(self, journal: Journal) -> None:
        self.journal = journal

    async def step(
        self,
        ctx: Context,
        name: str,
        function: Callable[..., Awaitable[str]],
        *args: Any,
        once: bool = False,
        undo: Message | None = None,
    ) -> str:
        """Each call of `function` must make another value, so that a second value shows that the step ran again."""
        value = await ctx.step(name, function, *args, once=once, undo=undo)
        self.journal.write("step", message_id=ctx.message_id, name=name, value=value)
        return value


def fail_as_told(message: Scripted, ctx: Context, who: str = "This attempt") -> None:
    if ctx.attempt <= message.fails:
        raise RuntimeError(f"{who} fails as told.")


async def work(seconds: float) -> str:
    await asyncio.sleep(seconds)
    return secrets.token_hex(8)


async def write_receipt(ctx: Context) -> None:
    await (await ctx.session()).execute(_RECEIPT, {"message_id": ctx.message_id})


def some_pause(chance: Random) -> float:
    return round(chance.uniform(0, chance.choice((0, 0.05, 0.05, 0.1, 0.4))), 3)


def some_fails(chance: Random) -> int:
    return chance.choices((0, 1, 2), weights=(88, 9, 3))[0]
