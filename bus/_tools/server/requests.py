"""The bodies and parameters that the routes for messages and tasks take."""

from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Self

from fastapi import Query
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from postbus._model import checks
from postbus._model.policies import Budget
from postbus._operations.exact_json import Raw
from postbus._operations.publishing import Draft
from postbus._operations.reading.statuses import CancellableStatus
from postbus._tools.server.bodies import AnyJson, JsonObject

MOST_CANCELLED = 5000  # tasks in one request


def _parsed(value: object) -> object:
    return datetime.fromisoformat(value) if isinstance(value, str) else value


def _in_utc(value: datetime) -> datetime:
    if value.utcoffset() is None or not 1970 <= value.year < 9999:
        raise ValueError("Give a time from 1970 on, with its zone, as in 2030-01-31T09:00:00Z")
    return value.astimezone(UTC)


Id = Annotated[str, Field(min_length=1, max_length=checks.MAX_ID_BYTES)]
Name = Annotated[str, Field(min_length=1, max_length=checks.MAX_NAME_BYTES)]
MessageId = Annotated[str, Field(min_length=1, max_length=2 * checks.MAX_ID_BYTES)]
Seconds = Annotated[float, Field(ge=0, le=checks.MAX_SECONDS)]
Instant = Annotated[datetime, BeforeValidator(_parsed), AfterValidator(_in_utc)]
Priority = Annotated[int, Field(ge=-checks.MAX_PRIORITY, le=checks.MAX_PRIORITY)]
Deadline = Annotated[Seconds | Instant | None, Field(description="Seconds from now, or a time.")]
Ago = Annotated[Seconds | Instant | None, Field(description="Of the last failure: seconds ago, or a time.")]
Only = Annotated[
    list[str] | None, Field(description="The ref of each delivery that a dry run listed. No other is touched.")
]
TenantName = Annotated[Name | None, Field(description="Whose it is. By default its task's, or the token's.")]
Limit = Annotated[int, Query(ge=1, le=500)]
Offset = Annotated[int, Query(ge=0, lt=2**31)]
Cursor = Annotated[str | None, Query(description="The next_cursor of the page before.")]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Limits(Body):
    messages: Annotated[int, Field(ge=1, le=2**53)] | None = None
    tokens: Annotated[int, Field(ge=1, le=2**53)] | None = None
    cost: Annotated[float, Field(gt=0, lt=1e18)] | None = None

    def budget(self) -> Budget:
        return Budget(messages=self.messages, tokens=self.tokens, cost=self.cost)


class Price(Body):
    model: Id
    input: Annotated[float, Field(ge=0, lt=1e18, description="For a million input tokens.")]
    output: Annotated[float, Field(ge=0, lt=1e18, description="For a million output tokens.")]


class Cancel(Body):
    task_ids: Annotated[list[Id], Field(max_length=MOST_CANCELLED)]
    status: CancellableStatus | None = Field(None, description="Cancel only those that still have this status.")


class Addressed(Body):
    type: Name = Field(description="The message's wire name.", examples=["Job"])
    payload: JsonObject = Field(description="Its fields. The text is stored as it is sent.")
    topic: Id | None = Field(None, description="By default the type.")
    key: Id | None = Field(None, description="Picks the agent's instance.")
    to: Name | None = Field(None, description="Send it to this agent alone. Its reply completes a new task.")
    delay: Seconds | None = None
    priority: Priority | None = None
    tenant: TenantName = None

    def draft(self, **more: Any) -> Draft:
        address = {name: getattr(self, name) for name in Addressed.model_fields if name != "payload"}
        return Draft(payload=self.payload.text, **address | more)


class Publish(Addressed):
    id: Id | None = Field(None, description="The same id twice is one message. By default the Idempotency-Key.")
    task_id: Id | None = None


class Start(Addressed):
    task_id: Id | None = Field(None, description="The same id twice is one task. By default the Idempotency-Key.")
    deadline: Deadline = None
    budget: Limits | None = None

    def draft(self, **more: Any) -> Draft:
        return super().draft(deadline=self.deadline, budget=self.budget.budget() if self.budget else None, **more)


class ReplayTask(Body):
    from_step: MessageId | None = Field(None, description="Drop this stored step and the later ones.")
    keep_steps: bool = Field(False, description="Go on with the stored steps although the run or the payload differs.")
    repeat: list[MessageId] = Field([], description="Finished steps to run a second time, though that is unsafe.")
    out_of_order: bool | list[str] = Field(
        False, description="Even after newer messages or an import: for all, or for a dry run's `overtaken`."
    )
    deadline: Deadline = None
    only: Only = None
    dry_run: bool = False


class Selected(Body):
    """Name tasks, one message, all that failed, or refs. The other fields narrow that down."""

    task_ids: list[Id] = []
    message_id: MessageId | None = None
    failed: bool = Field(False, description="Every dead letter that needs no timed-out task reopened.")
    agent: Name | None = None
    key: Id | None = None
    error: Annotated[str, Field(min_length=1)] | None = Field(None, description="A part of the last error.")
    since: Ago = None
    until: Ago = None
    only: Only = None
    tenant: Name | None = Field(None, description="Only this tenant's. By default the token's.")

    def options(self, tenant: str | None) -> dict[str, Any]:
        """All fields, as replay and discard take them."""
        given: dict[str, Any] = {name: value.text if isinstance(value, Raw) else value for name, value in self}
        ages = {name: given[name] for name in ("since", "until") if isinstance(given[name], int | float)}
        return given | {name: timedelta(seconds=age) for name, age in ages.items()} | {"tenant": tenant}


class ReplaySelected(Selected, ReplayTask):
    payload: JsonObject | None = Field(
        None, description="A corrected payload for the one message. Its steps run again."
    )


class Discard(Selected):
    pending: bool = Field(False, description="Discard pending deliveries instead, except running ones.")
    dry_run: bool = False


class Settlement(Body):
    """Give either `result` or `not_done`."""

    message_id: MessageId
    step: MessageId
    agent: Name | None = None
    key: Id | None = None
    result: AnyJson = Field(default_factory=lambda: Raw("null"), description="It took effect, and returned this.")
    not_done: bool = Field(False, description="It took no effect, so run it again.")
    unchecked: bool = Field(False, description="Skip the check of the result, as its type has changed since.")
    ref: Id | None = Field(None, description="The step's ref, as it was shown. Refuses a later attempt or result.")

    @model_validator(mode="after")
    def _says_one_thing(self) -> Self:
        if self.not_done == ("result" in self.model_fields_set):
            raise ValueError("Give one of: result, or not_done as true")
        return self

    def options(self) -> dict[str, Any]:
        given = {name: value for name, value in self if name != "not_done"}
        return given | {"result": None if self.not_done else self.result.text}
