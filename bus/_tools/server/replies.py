"""The shapes of answers, for the OpenAPI document. Routes write their JSON themselves, to keep payloads exact."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from postbus._operations.reading.statuses import TaskStatus


class Error(BaseModel):
    error: str = Field(description="A stable word, such as not_found.")
    detail: str = Field(description="The cause and the remedy, for people.")


class Health(BaseModel):
    status: Literal["ok"]


class Receipt(BaseModel):
    message_id: str
    task_id: str | None
    duplicate: bool = Field(description="That id was stored before, and stays as it was.")
    unrouted: bool = Field(description="No agent subscribes to it yet.")


class Receipts(BaseModel):
    items: list[Receipt]


class Message(BaseModel):
    message_id: str
    task_id: str | None
    type: str
    topic: str
    key: str
    sender: str | None
    recipient: str | None
    caused_by: str | None
    priority: int
    published_at: datetime
    tenant: str | None
    payload_bytes: int
    payload: Any = Field(description="Null in a list if it is longer than 64 KiB.")


class Fate(BaseModel):
    agent: str
    key: str
    status: str
    attempts: int
    reply: Any
    error: str | None


class MessageDetail(Message):
    deliveries: list[Fate]


class MessagePage(BaseModel):
    items: list[Message]
    next_cursor: str | None


class Task(BaseModel):
    task_id: str
    status: TaskStatus
    type: str | None = Field(description="Of the message that started it.")
    result: Any = Field(description="Null in a list if it is longer than 64 KiB.")
    result_bytes: int | None
    error: str | None
    created_at: datetime
    finished_at: datetime | None
    deadline: datetime | None
    tokens: int = Field(description="With those of its descendants, like `cost`.")
    cost: float
    unpriced_model: str | None = Field(description="A model with no known price, whose calls `cost` leaves out.")
    parent_id: str | None
    tenant: str | None
    progress: Any = Field(description="The latest value of ctx.progress. Null in a list if it is longer than 64 KiB.")


class TaskDetail(Task):
    messages: list[dict[str, Any]] = Field([], description="Each with its deliveries, and their steps and failures.")
    log: list[dict[str, Any]] = Field([], description="What people did to the task.")
    own_tokens: int = Field(0, description="Without those of its descendants, like `own_cost`.")
    own_cost: float = 0
    children: dict[str, Any] = Field({}, description="Their `total`, their `counts` by status, and up to 20 `items`.")
    undos: list[dict[str, Any]] = Field([], description="Its undo messages, in the order in which they go out.")


class TaskPage(BaseModel):
    items: list[Task]
    next_cursor: str | None


class Change(BaseModel):
    task_id: str
    status: TaskStatus
    changed: bool


class Cancellation(BaseModel):
    task_id: str
    status: TaskStatus | None = Field(description="Null if there is no such task.")
    changed: bool


class Cancellations(BaseModel):
    items: list[Cancellation]


class Spending(BaseModel):
    spent: float | None
    limit: float | None
    forgiven: float = Field(0, description="What was spent before the task was stopped, and no longer counts.")


class Price(BaseModel):
    model: str
    input: float
    output: float
    resumed: int = Field(description="How many tasks go on, which the lack of this price had paused.")


class Funds(BaseModel):
    task_id: str
    status: TaskStatus
    paused_because: str | None = Field(description="Why the task is paused under these limits. Null if it is not.")
    messages: Spending
    tokens: Spending
    cost: Spending
