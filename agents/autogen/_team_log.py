"""A team's run as it is stored: one step of the run's delivery for each letter that an agent has handled.

The step holds the change to the agent's state, the letters that it sent and what it put out, so they commit together.
postbus._record_messages copies the letters to the outbox and the handling to the inbox, for people to read.
"""

import json
from dataclasses import dataclass, field
from typing import Any

from autogen_core import AgentId

from postbus._db.database import LONG_DEADLINE
from postbus._model.rows import MessageRow
from postbus.agents.autogen._changes import Change, applied
from postbus.agents.autogen._delivery import Delivery
from postbus.agents.autogen._letters import Letter
from postbus.agents.autogen._values import Codec, dumps

_RECORDS = "SELECT result FROM postbus._steps WHERE delivery_id = $1 AND kind = 'team' ORDER BY position"


@dataclass
class Post:
    """A letter within a run, with the types of the agents that it is owed to."""

    key: str
    letter: Letter
    recipients: list[str]


@dataclass
class Progress:
    """Where a run stands. All values are still encoded."""

    states: dict[str, Any] = field(default_factory=dict)  # by agent type, the latest last
    owed: dict[tuple[str, str], Any] = field(default_factory=dict)  # letters by key and agent type, in order
    replies: dict[str, Any] = field(default_factory=dict)
    outputs: dict[str, list[Any]] = field(default_factory=dict)  # by team id


class TeamLog:
    def __init__(self, delivery: Delivery, codec: Codec, labels: dict[str, str]) -> None:
        """`labels` give the name that people see for each agent type."""
        self._delivery = delivery
        self._codec = codec
        self._labels = labels

    async def read(self) -> Progress:
        progress, delivery = Progress(), self._delivery
        rows = await delivery.db.fetch(_RECORDS, delivery.claim.id, deadline=LONG_DEADLINE) if delivery.is_rerun else []
        for (text,) in rows:
            record = json.loads(text)
            agent, effects = record["type"], json.loads(record["effects"])
            progress.states[agent] = applied(progress.states.pop(agent, None), effects["change"])
            if record["request"]:
                progress.replies[record["handled"]] = effects["reply"]
            progress.owed.pop((record["handled"], agent), None)
            for sent in record["sent"]:
                progress.owed |= {(sent["id"], to): json.loads(sent["payload"]) for to in sent["owed"]}
            progress.outputs.setdefault(effects["team"], []).extend(effects["said"])
            progress.outputs.pop(effects["drained"], None)
        return progress

    async def write(
        self,
        name: str,
        agent: AgentId,
        handled: Post,
        *,
        cause: tuple[str, str] | None,
        change: Change | None,
        reply: Any,
        sent: list[Post],
        said: list[Any],
        drained: str | None,
        elapsed: float,
    ) -> None:
        """`cause` is the letter and the agent type that a request comes from. `drained` is a nested team's id."""
        here = handled.key, agent.type
        effects = {"change": change, "team": agent.key, "drained": drained}
        effects |= self._codec.encode({"reply": reply, "said": said}, f"The output of {self._labels[agent.type]}")
        # JSON within JSON, as Postgres cannot look into a text that has a NUL anywhere.
        record: dict[str, Any] = {
            "agent": self._labels[agent.type],
            "type": agent.type,
            "handled": handled.key,
            "request": self._row(handled, cause) if handled.letter.is_request else None,
            "sent": [self._row(post, here) | {"owed": post.recipients} for post in sent],
            "effects": dumps(effects),
        }
        self._delivery.flush()  # what it published to core agents must not be lost with its state kept
        await self._delivery.flushed()
        claim = self._delivery.claim
        messages = [
            MessageRow(m["id"], None, m["topic"], claim.key, m["type"], m["payload"], m["recipient"])._replace(
                sender=m["sender"], caused_by=m["caused_by"], wants_reply=m["recipient"] is not None
            )
            for m in filter(None, [record["request"], *record["sent"]])
        ]
        handlings = [{"message_id": handled.key, "agent": record["agent"], "elapsed": elapsed}]
        handlings += [{"message_id": p.key, "agent": claim.agent, "elapsed": 0} for p in sent if not p.recipients]
        fields = {"result": dumps(record), "elapsed": elapsed, "messages": messages, "awaits": dumps(handlings)}
        await self._delivery.write(name, "team", "recorded", **fields)

    def _row(self, post: Post, cause: tuple[str, str] | None) -> dict[str, Any]:
        letter, claim = post.letter, self._delivery.claim
        return {
            "id": post.key,
            "type": letter.type,
            "topic": self._labels.get(letter.to.type, letter.to.type),
            "recipient": self._labels[letter.to.type] if letter.is_request else None,
            "caused_by": cause[0] if cause else claim.message_id,
            "sender": self._labels[cause[1]] if cause else claim.agent,
            "payload": dumps(letter.stored(self._codec)),
        }
