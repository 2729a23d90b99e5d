"""A coordinator with a bug and its fix, for rebuilding state."""

import asyncio
import os
from pathlib import Path

from pydantic import BaseModel
from sqlalchemy import text

from postbus import Agent, Bus, Message, handler


class Score(Message):
    points: int


class Scored(Message):
    pass


class Board(BaseModel):
    points: list[int] = []


def folder():
    return Path(os.environ["TEST_FOLDER"])


def weigh(points) -> int:
    with (folder() / "weighed").open("a") as calls:
        calls.write(f"{points}\n")
    return points * 10


class Keeper(Agent[Board]):
    bonus = 0

    @handler
    async def on_score(self, message: Score, ctx):
        weight = await ctx.step("weigh", weigh, message.points)
        ctx.publish(Scored())
        await ctx.flush()
        while (hold := folder() / f"hold-{message.points}").exists():
            hold.with_suffix(".reached").touch()
            await asyncio.sleep(0.01)
        session = await ctx.session()
        await session.execute(text("INSERT INTO scores VALUES (:id)"), {"id": ctx.message_id})
        self.state.points.append(weight + self.bonus + await session.scalar(text("SELECT 1")))
        ctx.publish(Scored())


class BuggyKeeper(Keeper, name="Keeper"):
    bonus = 1000


class Latecomer(Agent[Board]):
    @handler
    async def on_score(self, message: Score, ctx):
        self.state.points.append(message.points)


bus = Bus(agents=[Keeper])
buggy = Bus(agents=[BuggyKeeper])
extended = Bus(agents=[Keeper, Latecomer])
