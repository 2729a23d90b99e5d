"""A team of assistants with tools, for tests that kill its worker. Each answer depends on all that its model saw."""

import hashlib

from postbus import Bus
from postbus.agents.assistant import Assistant
from postbus.agents.teams import SelectorTeam, TextMention
from tests.support.kills import note
from tests.support.models import call, model, results


def digest(messages):
    seen = [getattr(part, "content", None) or part.args for message in messages for part in message.parts]
    return hashlib.sha256(repr(seen).encode()).hexdigest()[:8]


async def search(topic: str) -> str:
    note("search")
    return f"three facts on {topic}"


async def publish(text: str) -> str:
    note("publish")
    return f"published {len(text)} letters"


def research(messages, info):
    note(f"researcher {digest(messages)}")
    found = results(messages)
    return f"I found {found[0]} ({digest(messages)})." if found else call("search", topic="outboxes")


def write(messages, info):
    note(f"writer {digest(messages)}")
    done = results(messages)
    return f"DONE: {done[0]} ({digest(messages)})." if done else call("publish", text=messages[-1].parts[-1].content)


def chair(messages, info):
    note(f"chair {digest(messages)}")
    return "writer" if "I found" in messages[-1].parts[-1].content else "researcher"


team = SelectorTeam(
    "editorial",
    [
        Assistant.declare("researcher", model=model(research), tools=[search]),
        Assistant.declare("writer", model=model(write), tools=[publish]),
    ],
    model=model(chair),
    stop=TextMention("DONE"),
    max_turns=3,
)
bus = Bus(agents=team.agents)
