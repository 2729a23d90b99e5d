"""An assistant with parallel tools, for tests that kill its worker."""

import asyncio

from pydantic_ai import ModelResponse

from postbus import Agent, Bus, Context, Message, handler
from postbus.agents.assistant import Assistant
from postbus.agents.chat import ChatMessage
from tests.support.kills import note
from tests.support.models import call, model, results


class Forecast(Message):
    pass


async def weather(city: str) -> str:
    await asyncio.sleep(0.1 if city == "Rome" else 0)  # so that the two usually commit apart
    note(f"weather {city}")
    return f"rain in {city}"


def answer(messages, info):
    number = sum(isinstance(message, ModelResponse) for message in messages) + 1
    note(f"model {number}")
    if number == 1:
        return [call("weather", city="Oslo"), call("weather", city="Rome")]
    return call("remember", text=" and ".join(results(messages))) if number == 2 else "Take a coat."


Forecaster = Assistant.declare("Forecaster", model=model(answer), tools=[weather], memory="{key}")


class Desk(Agent):
    @handler
    async def on_forecast(self, message: Forecast, ctx: Context) -> None:
        ctx.complete(await ctx.ask(ChatMessage(text="Weather?"), to=Forecaster, returns=ChatMessage))


bus = Bus(agents=[Forecaster, Desk])
