"""A coordinator that fans a task out to scripted errands and joins their receipts."""

from pydantic import BaseModel

from postbus import Agent, Bus, Context, Message, handler
from tests.apps.scripted import Clerk, Errand, Receipt


class Commission(Message):
    scripts: dict[str, str]


class Outstanding(BaseModel):
    expected: int = 0
    names: list[str] = []


class Foreman(Agent[Outstanding], per="task"):
    @handler
    async def on_commission(self, message: Commission, ctx: Context):
        self.state.expected = len(message.scripts)
        for name, script in message.scripts.items():
            ctx.publish(Errand(name=name, script=script), key=name)

    @handler
    async def on_receipt(self, message: Receipt, ctx: Context):
        self.state.names.append(message.name)
        if len(self.state.names) == self.state.expected:
            ctx.complete(self.state.names)


bus = Bus(agents=[Foreman, Clerk])
