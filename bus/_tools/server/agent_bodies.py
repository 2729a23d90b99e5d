"""What agents in other languages send and get."""

from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from postbus._model import charges, checks
from postbus._operations.publishing import Draft
from postbus._tools.server.bodies import MAX_MESSAGES, AnyJson
from postbus._tools.server.requests import Body, Id, Name, Seconds, Start


def _storable(value: object) -> object:
    """JavaScript may cut a text inside a surrogate pair, which is no reason to lose the failure."""
    return checks.storable(value, 100_000) if isinstance(value, str) else value


Reason = Annotated[str, Field(min_length=1), BeforeValidator(_storable)]
Count = Annotated[int, Field(ge=1, le=2**31 - 1)]
LeaseSeconds = Annotated[float, Field(ge=0.1, le=86_400)]


class Subscription(Body):
    type: Name
    topic: Id | None = Field(None, description="By default the type. It may be a prefix that ends in *.")


class Rate(Body):
    count: Count
    per: float = Field(1, ge=0.001, le=checks.MAX_SECONDS, description="Seconds.")


class Declaration(Body):
    subscriptions: list[Subscription] = Field(min_length=1, max_length=1000)
    per: Literal["key", "task"] | None = Field(None, description="Gives it a state and a mailbox per key or task.")
    on_dead_letter: Literal["continue", "hold"] = "continue"
    concurrency: Count | None = None
    rate: Rate | None = None


class Claim(Body):
    limit: int = Field(1, ge=1, le=100)
    lease: LeaseSeconds = Field(30, description="Seconds until each delivery goes to another, unless extended.")
    wait: float = Field(0, ge=0, le=60, description="Seconds to wait for mail.")
    types: list[Name] | None = Field(None, min_length=1, description="Those that this code knows. By default all.")
    worker: Name | None = Field(None, description="A name for this process, for people. By default the agent's.")


class Extension(Body):
    lease: LeaseSeconds | None = Field(None, description="Seconds from now. By default as in the claim.")
    progress: AnyJson | None = Field(None, description="How far the task has come, in 16 KiB at most.")


class Spending(Body):
    tokens: Annotated[int, Field(ge=0, le=2**40)] | None = Field(None, description="For the task's budget.")
    cost: Annotated[float, Field(ge=0, lt=1e18)] | None = None
    model: str | None = Field(
        None, description="Its stated price goes before `cost`. With neither, a cost budget pauses."
    )
    input_tokens: Annotated[int, Field(ge=0, le=2**40)] = Field(0, description="With a model, in place of `tokens`.")
    output_tokens: Annotated[int, Field(ge=0, le=2**40)] = 0

    def spent(self) -> str | None:
        charge = charges.checked(self.tokens or 0, self.cost, self.model, self.input_tokens, self.output_tokens)
        return charges.encoded([charge] if charge else [])


class Outgoing(Start):
    """It inherits the task, key and priority of the message being handled."""

    start: bool = Field(False, description="Open a child task with it. Only then task_id, deadline and budget apply.")
    task_id: Id | None = Field(None, description="Of the new task.")
    detached: bool = Field(False, description="The new task is no child, and this task's limits do not reach it.")

    @model_validator(mode="after")
    def _only_with_start(self) -> Self:
        if not self.start and (self.task_id, self.deadline, self.budget, self.detached) != (None, None, None, False):
            raise ValueError(
                'task_id, deadline, budget and detached are for a new task. Add "start": true, or leave them out'
            )
        return self

    def draft(self, **more: Any) -> Draft:
        return super().draft(starts_task=self.start, task_id=self.task_id, detached=self.detached, **more)


class Completion(Spending):
    state: AnyJson | None = Field(None, description="The new state. Left out or null, it stays as it is.")
    messages: list[Outgoing] = Field([], max_length=MAX_MESSAGES, description="Published in this order.")
    reply: AnyJson | None = Field(None, description="For an asker, if the delivery has wants_reply.")
    reply_type: Name | None = Field(None, description="A wire name, if the reply is a message.")
    outcome: Literal["completed", "failed"] | None = Field(None, description="Ends the task.")
    result: AnyJson | None = Field(None, description="Of a completed task.")
    error: Reason | None = Field(None, description="Why the task failed.")
    max_depth: Count | None = Field(1000, description="The longest chain of messages. Null lifts the limit.")

    @model_validator(mode="after")
    def _outcome_fits(self) -> Self:
        if self.result and self.outcome != "completed":
            raise ValueError('A result ends the task, so it needs "outcome": "completed"')
        if (self.error is not None) != (self.outcome == "failed"):
            raise ValueError('"outcome": "failed" and an error go together. To fail only this attempt, use /fail')
        return self

    def result_or_error(self) -> str | None:
        return (self.result.text if self.result else "null") if self.outcome == "completed" else self.error


class Failure(Spending):
    error: Reason
    traceback: str | None = None
    attempts: Count = Field(5, description="How many it gets in all. With 1 it is a dead letter at once.")
    delay: Seconds | None = Field(None, description="Until the next attempt. By default 1 s, doubling.")


class StoredSubscription(BaseModel):
    type: str | None
    topic: str
    key: str | None


class Agent(BaseModel):
    name: str
    per: Literal["key", "task"] | None
    on_dead_letter: Literal["continue", "hold"]
    concurrency: int | None
    rate: dict[str, float] | None
    subscriptions: list[StoredSubscription]


class Leased(BaseModel):
    lease: str
    expires_at: datetime
    message_id: str
    task_id: str | None
    agent: str
    key: str
    type: str
    topic: str
    sender: str | None
    wants_reply: bool
    attempt: int
    traceparent: str | None
    tracestate: str | None
    payload: Any
    state: Any = Field(description="Null until a first one is committed.")


class Claimed(BaseModel):
    deliveries: list[Leased]


class Extended(BaseModel):
    expires_at: datetime


class Ended(BaseModel):
    status: Literal["handled", "retrying", "dead", "released"]
