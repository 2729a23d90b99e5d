"""A conversation as plain JSON, and back."""

import hashlib
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, JsonValue, NonNegativeInt, ValidationError

from postbus import Bus, InvalidInput, NotFound
from postbus._engine.hosting import Statements
from postbus.agents.chat._message import ChatMessage
from postbus.agents.chat._protocol import conversation_of

sql = Statements(__file__)


class _Said(BaseModel, extra="forbid"):
    within: str = ""  # the path of an inner team, as in "/drafting"
    said_at: datetime
    message: ChatMessage


class _Heard(BaseModel, extra="forbid"):
    message: NonNegativeInt  # an index into the messages
    own: bool = False
    instead: ChatMessage | None = None


class _Memory(BaseModel, extra="forbid"):
    state: JsonValue = None
    history: list[_Heard] = []


class _Saved(BaseModel, extra="forbid"):
    version: Literal[1]
    team: _Memory
    participants: dict[str, _Memory]
    messages: list[_Said]


class Instance(NamedTuple):
    path: str  # empty for the team itself, else as in "writer" or "drafting/writer"
    agent: str
    key: str
    is_team: bool


async def save(bus: Bus, tenant: str, instances: list[Instance]) -> dict[str, Any]:
    """The first of the instances is the team's own, here and in `load`."""
    name, key = instances[0].agent, instances[0].key
    states = [
        (await bus.export_state(each.agent, keys=[each.key], tenant=tenant or None)).get(each.key) for each in instances
    ]
    if states[0] is None:
        raise NotFound(
            f"The team {name} has no conversation {key!r}. Pass its key, by default its task's id, and its "
            "tenant= if it has one."
        )
    if states[0].get("run") and await bus.fetch(sql.task_under_way, states[0]["task_id"]):
        raise InvalidInput(f"Task {states[0]['task_id']!r} is still under way. Call team.stop, or wait for its end.")
    heard = await bus.fetch(sql.histories, [each.agent for each in instances], [each.key for each in instances], tenant)
    said = await bus.fetch(sql.entries, list({row["said"] for row in heard}))
    index = {row["id"]: n for n, row in enumerate(said)}
    memories = [
        _Memory(state=state | {"task_id": None, "run": None} if each.is_team and state else state)
        for each, state in zip(instances, states, strict=True)
    ]
    for row in heard:
        if row["said"] in index:
            instead = row["body"] and ChatMessage.model_validate_json(row["body"])
            memories[row["n"] - 1].history.append(_Heard(message=index[row["said"]], own=row["own"], instead=instead))
    messages = [
        _Said(
            within=row["conversation"].removeprefix(conversation_of(key, name)),
            said_at=row["said_at"],
            message=ChatMessage.model_validate_json(row["body"]),
        )
        for row in said
    ]
    participants = {each.path: memory for each, memory in zip(instances[1:], memories[1:], strict=True)}
    saved = _Saved(version=1, team=memories[0], participants=participants, messages=messages)
    return saved.model_dump(mode="json", exclude_defaults=True)


async def load(bus: Bus, tenant: str, instances: list[Instance], state: Mapping[str, Any]) -> None:
    name, key, by_path = instances[0].agent, instances[0].key, {each.path: each for each in instances}
    saved, conversation = _checked(state, [path for path in by_path if path]), conversation_of(key, name)
    if await bus.fetch(sql.conversation_exists, conversation, tenant):
        raise InvalidInput(f"The team {name} already has a conversation {key!r}. Load under a new key.")
    memories = [(by_path[path], memory) for path, memory in [*saved.participants.items(), ("", saved.team)]]
    # The states go first: until the messages are in, a load that failed or crashed can be repeated.
    for each, memory in memories:
        if memory.state not in (None, {}):
            await bus.import_state(each.agent, {each.key: memory.state}, tenant=tenant or None)
    ids = [
        hashlib.sha256(f"{tenant}{(conversation, n)!r}".encode()).hexdigest()[:32] for n in range(len(saved.messages))
    ]
    said = [
        (said_id, conversation + entry.within, entry.said_at, entry.message.model_dump_json())
        for said_id, entry in zip(ids, saved.messages, strict=True)
    ]
    heard = [
        (ids[entry.message], each.agent, each.key, entry.own, entry.instead and entry.instead.model_dump_json())
        for each, memory in memories
        for entry in memory.history
    ]
    await bus.execute(sql.load_conversation, *_columns(said, 4), *_columns(heard, 5), tenant)


def _checked(state: Mapping[str, Any], paths: list[str]) -> _Saved:
    try:
        saved = _Saved.model_validate(state)
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"])) or "the state"
        raise InvalidInput(f"This is not what save_state returned ({where}: {fault['msg']}).") from None
    if unknown := saved.participants.keys() - paths:
        raise InvalidInput(
            f"The state has the participant {min(unknown)!r}, and the team has: {', '.join(paths)}. "
            "Rename it in state['participants'], or remove it there."
        )
    memories = [saved.team, *saved.participants.values()]
    if any(entry.message >= len(saved.messages) for memory in memories for entry in memory.history):
        raise InvalidInput("This is not what save_state returned: a history refers to a message that is missing.")
    if any(entry.within and not entry.within.startswith("/") for entry in saved.messages):
        raise InvalidInput("This is not what save_state returned: a message's 'within' does not begin with /.")
    return saved


def _columns(rows: list[Any], count: int) -> list[list[Any]]:
    return [[row[n] for row in rows] for n in range(count)]
