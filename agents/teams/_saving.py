"""A conversation as plain JSON, and back."""

import hashlib
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, JsonValue, NonNegativeInt, ValidationError

from postbus import Bus, InvalidInput, NotFound
from postbus.agents.chat._message import ChatMessage
from postbus.agents.chat._protocol import conversation_of
from postbus.agents.teams._conductor import IS_UNDER_WAY

if TYPE_CHECKING:
    from postbus.agents.teams._team import Team

_HEARD = """
SELECT i.n, h.said, h.own, h.body FROM unnest($1::text[], $2::text[]) WITH ORDINALITY i (agent, key, n)
JOIN postbus._chat_histories h USING (agent, key) ORDER BY h.seq
"""
_SAID = "SELECT id, conversation, said_at, body FROM postbus._chat_texts WHERE id = ANY ($1) ORDER BY seq"
_IS_USED = "SELECT FROM postbus._chat_entries WHERE conversation = $1 LIMIT 1"
# One statement, and the ids are the same each time, so a repeat after a lost answer adds nothing.
_LOAD = """
WITH said AS (
    INSERT INTO postbus._chat_entries (id, conversation, said_at, body, position)
    SELECT id, conversation, said_at, body, row_number() OVER (PARTITION BY conversation ORDER BY n)
    FROM unnest($1::uuid[], $2::text[], $3::timestamptz[], $4::text[])
        WITH ORDINALITY s (id, conversation, said_at, body, n)
    ORDER BY n ON CONFLICT (id) DO NOTHING RETURNING id
)
INSERT INTO postbus._chat_histories (said, agent, key, own, body)
SELECT id, agent, key, own, body
FROM unnest($5::uuid[], $6::text[], $7::text[], $8::boolean[], $9::text[])
    WITH ORDINALITY h (id, agent, key, own, body, n)
WHERE id IN (SELECT id FROM said) ORDER BY n
"""


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _Said(_Strict):
    within: str = ""  # the path of an inner team, as in "/drafting"
    said_at: datetime
    message: ChatMessage


class _Heard(_Strict):
    message: NonNegativeInt  # an index into the messages
    own: bool = False
    instead: ChatMessage | None = None


class _Memory(_Strict):
    state: JsonValue = None
    history: list[_Heard] = []


class _Saved(_Strict):
    version: Literal[1]
    team: _Memory
    participants: dict[str, _Memory]
    messages: list[_Said]


class _Instance(NamedTuple):
    path: str  # empty for the team itself, else as in "writer" or "drafting/writer"
    agent: str
    key: str
    is_team: bool


def _instances(team: "Team", key: str, path: str = "") -> Iterator[_Instance]:
    yield _Instance(path, team.name, key, True)
    for name in team._descriptions:
        place = (conversation_of(key, team.name), f"{path}/{name}" if path else name)
        if name in team._inner:
            yield from _instances(team._inner[name], *place)
        else:
            yield _Instance(place[1], name, place[0], False)


async def save(team: "Team", bus: Bus, key: str) -> dict[str, Any]:
    instances = list(_instances(team, key))
    states = [(await bus.export_state(each.agent, keys=[each.key])).get(each.key) for each in instances]
    if states[0] is None:
        raise NotFound(f"The team {team.name} has no conversation {key!r}. Pass its key, by default its task's id.")
    if states[0].get("run") and await bus.fetch(IS_UNDER_WAY, states[0]["task_id"]):
        raise InvalidInput(f"Task {states[0]['task_id']!r} is still under way. Call team.stop, or wait for its end.")
    heard = await bus.fetch(_HEARD, [each.agent for each in instances], [each.key for each in instances])
    said = await bus.fetch(_SAID, list({row["said"] for row in heard}))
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
            within=row["conversation"].removeprefix(conversation_of(key, team.name)),
            said_at=row["said_at"],
            message=ChatMessage.model_validate_json(row["body"]),
        )
        for row in said
    ]
    participants = {each.path: memory for each, memory in zip(instances[1:], memories[1:], strict=True)}
    saved = _Saved(version=1, team=memories[0], participants=participants, messages=messages)
    return saved.model_dump(mode="json", exclude_defaults=True)


async def load(team: "Team", bus: Bus, key: str, state: Mapping[str, Any]) -> None:
    instances = {each.path: each for each in _instances(team, key)}
    saved = _checked(state, [path for path in instances if path])
    conversation = conversation_of(key, team.name)
    if await bus.fetch(_IS_USED, conversation):
        raise InvalidInput(f"The team {team.name} already has a conversation {key!r}. Load under a new key.")
    memories = [(instances[path], memory) for path, memory in [*saved.participants.items(), ("", saved.team)]]
    # The states first: until the messages are in, a load that failed or crashed can be repeated.
    for each, memory in memories:
        if memory.state not in (None, {}):
            await bus.import_state(each.agent, {each.key: memory.state})
    ids = [hashlib.sha256(repr((conversation, n)).encode()).hexdigest()[:32] for n in range(len(saved.messages))]
    said = [
        (said_id, conversation + entry.within, entry.said_at, entry.message.model_dump_json())
        for said_id, entry in zip(ids, saved.messages, strict=True)
    ]
    heard = [
        (ids[entry.message], each.agent, each.key, entry.own, entry.instead and entry.instead.model_dump_json())
        for each, memory in memories
        for entry in memory.history
    ]
    await bus.execute(_LOAD, *_columns(said, 4), *_columns(heard, 5))


def _checked(state: Mapping[str, Any], paths: list[str]) -> _Saved:
    try:
        saved = _Saved.model_validate(state)
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"])) or "the state"
        raise InvalidInput(f"This is not what save_state returned ({where}: {fault['msg']}).") from None
    if strangers := saved.participants.keys() - paths:
        raise InvalidInput(
            f"The state has the participant {min(strangers)!r}, and the team has: {', '.join(paths)}. "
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
