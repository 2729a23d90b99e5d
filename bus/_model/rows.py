"""Python twins of the composite types in _sql/rows.sql. Their fields must stay in the same order."""

import json
from collections.abc import Iterable
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal, NamedTuple


class Registration(NamedTuple):
    """An agent as postbus._register_agents reads it, from JSON."""

    name: str
    per: str | None  # None for an agent with no state
    types: list[str]
    subscriptions: list[tuple[str, str]]  # a topic and a type
    holds: bool = False
    concurrency: int | None = None
    rate_count: int | None = None
    rate_period: float | None = None
    tenant_concurrency: int | None = None
    tenant_rate_count: int | None = None
    tenant_rate_period: float | None = None


class MessageRow(NamedTuple):
    message_id: str
    task_id: str | None
    topic: str
    key: str
    type: str
    payload: str
    recipient: str | None = None
    delay: float | None = None
    priority: int | None = None
    sender: str | None = None
    sender_key: str | None = None
    caused_by: str | None = None
    depth: int | None = None
    after_end: bool | None = None
    wants_reply: bool | None = None
    settings: str | None = None
    trace: str | None = None
    dropped: str | None = None
    tenant: str | None = None  # empty for none. None takes that of its task or its cause.

    def setting(self, name: str) -> Any:
        return json.loads(self.settings).get(name) if self.settings else None

    def with_settings(self, **more: Any) -> "MessageRow":
        return self._replace(settings=json.dumps(json.loads(self.settings) | more if self.settings else more))


class Claimed(NamedTuple):
    id: int
    token: int
    mailbox: int | None
    agent: str
    key: str
    type: str
    message_id: str
    task_id: str | None
    attempts: int
    runs: int
    crashes: int
    priority: int
    wants_reply: bool
    after_end: bool
    topic: str
    message_key: str
    sender: str | None
    depth: int
    payload: str | None  # None when large
    ordinal: int | None
    state: str | None
    state_is_large: bool | None
    run_at: datetime
    trace: str | None
    untyped: bool  # no message class wrote the payload
    unchecked: str | None  # publish or send, if it has yet to meet that hook of the interventions
    stopping: bool = False  # its task is halted, and it runs only to clean up
    tenant: str = ""  # empty for none
    notes: None = None  # only the last row of an exchange has them, and it is no claim


class CommitNotes(NamedTuple):
    next_in: float | None = None
    refused: list[int] | None = None
    waits: list[Any] | None = None  # each has the fields of a StepState
    paused: list[str] | None = None
    swept_at: datetime | None = None
    halted: list[int] | None = None
    turns: str | None = None

    @classmethod
    def of(cls, last_row: Any) -> "CommitNotes":
        return cls(*last_row["notes"] or ())


class Charge(NamedTuple):
    """One call of ctx.spend, as postbus._store_charges reads it from JSON."""

    tokens: int
    cost: Decimal | None = Decimal()  # None for a model call that has only the price that is stated
    model: str | None = None
    answered_as: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    step: str | None = None
    at: datetime | None = None  # None is the time of its commit


class Reply(NamedTuple):
    text: str | None = None
    type_tag: str | None = None  # the class, if the reply is a message; see _model/replies.py
    dropped: str | None = None  # why an intervention dropped the reply


NO_REPLY = Reply()


class Finished(NamedTuple):
    id: int
    token: int
    mailbox: int | None = None
    ordinal: int | None = None
    state: str | None = None
    messages: list[MessageRow] | None = None
    reply: str | None = None
    reply_type: str | None = None
    outcome: str | None = None
    result: str | None = None
    reply_dropped: str | None = None
    charges: str | None = None


Setback = Literal["retry", "dead", "crash", "wait", "drop", "stop", "release"]


class Unfinished(NamedTuple):
    id: int
    token: int
    mailbox: int | None
    kind: Setback
    delay: float | None = None
    error: str | None = None
    traceback: str | None = None
    charges: str | None = None
    in_clean_up: bool = False
    has_clean_up: bool = False


class Question(NamedTuple):
    prompt: str | None = None
    details: str | None = None
    schema: str | None = None
    kind: str | None = None


class StepWrite(NamedTuple):
    delivery_id: int
    token: int
    name: str
    kind: str
    status: str
    result: str | None = None
    elapsed: float | None = None
    awaits: str | None = None
    timeout: float | None = None
    messages: list[MessageRow] | None = None
    seen: int | None = None
    version: str | None = None
    follows: str | None = None
    fork: str | None = None
    within: str | None = None
    subject: str | None = None
    digest: str | None = None
    site: str | None = None
    raised: str | None = None
    error: str | None = None
    question: Question | None = None
    signal_id: str | None = None
    charges: str | None = None
    members: str | None = None


NOT_STORED = "not stored"  # the status with which a write is answered that its task's halt has barred


class StepState(NamedTuple):
    token: int
    name: str
    status: str
    result: str | None
    result_type: str | None
    error: str | None
    awaits: str | None
    remaining: float | None
    due_at: datetime | None = None
    actor: str | None = None


def weight(messages: Iterable[MessageRow] | None, *texts: str | None) -> int:
    """About how many bytes of work these are for the database. A row costs as much as a kilobyte."""
    total = 0
    for message in messages or ():
        total += len(message.payload) + 1000
    for text in texts:
        if text:
            total += len(text)
    return total


def deadline_for(weight: int) -> float:
    return 10 + weight / 1e6
