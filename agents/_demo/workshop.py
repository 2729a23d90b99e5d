"""The workshop's agents. Each text is one task.

    Submitted > Router > article   > Writer <> Reviewer > Digest   > Coordinator
                       > reference > Copyist            > Digest
                       > note      > Copyist            > Digest
                       > all three > Indexer            > Keywords > Coordinator

Handlers that compute are a plain `def`, and so run in a thread.
"""

import os
from typing import Any

from pydantic import BaseModel

from postbus import Agent, Bus, Context, Retry, handler
from postbus.agents._demo import faults, prose, rules, summary
from postbus.agents._demo.messages import Digest, Draft, Keywords, Manuscript, SentBack, Submitted

INDEXER_ATTEMPTS = 3
MODEL_VARIABLE = "POSTBUS_DEMO_MODEL"  # names the model for model_workshop.py


class Router(Agent, name="demo.Router"):
    @handler
    def route(self, message: Submitted, ctx: Context) -> None:
        kind = summary.kind_of(prose.parse(message.text))
        ctx.publish(Manuscript(text=message.text), topic=f"demo.path.{kind}")


class WriterState(BaseModel):
    sentences: list[str] = []
    objections: list[str] = []


class Writer(Agent[WriterState], name="demo.Writer", per="task"):
    @handler(topic="demo.path.article")
    def write(self, message: Manuscript, ctx: Context) -> None:
        self.state.sentences = prose.parse(message.text).sentences
        ctx.publish(self._draft(1))

    @handler
    def revise(self, message: SentBack, ctx: Context) -> None:
        self.state.objections += message.objections
        ctx.publish(self._draft(message.number + 1))

    def _draft(self, number: int) -> Draft:
        def extract(positions: list[int]) -> dict[int, str]:
            return {position: self.state.sentences[position] for position in positions}

        def meets_objections(positions: list[int]) -> bool:
            return set(self.state.objections).isdisjoint(rules.objections(extract(positions)))

        return Draft(number=number, extract=extract(summary.digest(self.state.sentences, meets_objections)))


class Reviewer(Agent, name="demo.Reviewer"):
    @handler
    async def review(self, message: Draft, ctx: Context) -> None:
        if objections := rules.objections(message.extract):
            ctx.publish(SentBack(number=message.number, objections=objections))
        else:
            ctx.publish(Digest(text=" ".join(message.extract.values()), kind="article", drafts=message.number))


class Copyist(Agent, name="demo.Copyist"):
    @handler(topic="demo.path.reference")
    def outline(self, message: Manuscript, ctx: Context) -> None:
        ctx.publish(Digest(text=summary.outline(prose.parse(message.text)), kind="reference"))

    @handler(topic="demo.path.note")
    def quote(self, message: Manuscript, ctx: Context) -> None:
        page = prose.parse(message.text)
        ctx.publish(Digest(text=" ".join(dict.fromkeys(page.sentences)) or summary.outline(page), kind="note"))


def pick_keywords(text: str) -> Keywords:
    return Keywords(words=summary.keywords(prose.parse(text)), picked_by=os.getpid())


class Indexer(Agent, name="demo.Indexer"):
    @handler(topic="demo.path.*", retry=Retry(attempts=INDEXER_ATTEMPTS, delay=0.2))
    async def index(self, message: Manuscript, ctx: Context) -> None:
        keywords = await ctx.step("keywords", pick_keywords, message.text)
        await faults.inject(ctx.task_id)
        ctx.publish(keywords)


class Parts(BaseModel):
    digest: Digest | None = None
    keywords: list[str] | None = None


class Coordinator(Agent[Parts], name="demo.Coordinator", per="task"):
    @handler
    async def join(self, message: Digest | Keywords, ctx: Context) -> None:
        if isinstance(message, Digest):
            self.state.digest = message
        else:
            self.state.keywords = message.words
        if self.state.digest is not None and self.state.keywords is not None:
            ctx.complete(self.state)


OTHER_AGENTS: list[type[Agent[Any]]] = [Router, Reviewer, Copyist, Indexer, Coordinator]

bus = Bus(agents=[Writer, *OTHER_AGENTS])
