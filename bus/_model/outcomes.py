"""What a run leaves behind: its messages, its commit, its failure. HTTP leases follow the same rules."""

from itertools import chain

from postbus._model import charges, checks
from postbus._model.addressing import RESTART, start_id
from postbus._model.errors import InvalidInput, Reject
from postbus._model.message import Message
from postbus._model.policies import Retry, rest_after
from postbus._model.rows import NO_REPLY, Charge, Claimed, Finished, MessageRow, Reply, Setback, Unfinished

MAX_PROGRESS_BYTES = 16 * 1024


class Effects:
    """What a handler has asked for and not yet committed."""

    __slots__ = ("closed", "flushing", "keeps_task_open", "messages", "outcome", "result", "size", "sources", "spent")

    def __init__(self) -> None:
        self.messages: list[MessageRow] = []
        self.flushing: dict[object, list[MessageRow]] = {}  # taken by a flush that has yet to begin
        self.sources: dict[str, Message] = {}  # what each row was made from, by message id, until it is sent
        self.size = 0
        self.outcome: str | None = None
        self.result: str | None = None
        self.spent: list[Charge] = []  # steps in threads append to it
        self.keeps_task_open = False
        self.closed = False

    def outgoing(self) -> list[MessageRow] | None:
        """A flush in a branch that outlives its handler never begins, and its messages commit with the rest."""
        if self.flushing:
            return [*chain(*self.flushing.values()), *self.messages] or None
        return self.messages or None

    def spending(self, *, takes: bool = False) -> str | None:
        """The charges as JSON. With `takes` they are forgotten, as the caller stores them."""
        if not self.spent:
            return None
        spent = self.spent.copy()
        if takes:
            del self.spent[: len(spent)]
        return charges.encoded(spent)


def check_progress(value: str) -> str:
    """Takes JSON."""
    if (size := len(value.encode(errors="replace"))) > MAX_PROGRESS_BYTES:
        raise InvalidInput(
            f"The progress has {size:,} bytes of JSON, and the limit is {MAX_PROGRESS_BYTES:,}. Report a summary, "
            "and publish the rest as a message."
        )
    return value


def check_depth(type_name: str, cause: Claimed, max_depth: int | None, remedy: str) -> None:
    """`remedy` says how the agent lifts the bound."""
    if max_depth is not None and cause.depth >= max_depth:
        raise Reject(
            f"{type_name} would pass a causal depth of {max_depth:,} messages, so agents may be answering "
            f"each other for ever. If the loop is meant, {remedy.format(agent=cause.agent)} and replay."
        )


def parent_of_new_task(cause: Claimed, outcome: str | None, detached: bool) -> str | None:
    """A task that has ended or is failing would only stop its child."""
    return None if detached or cause.after_end or outcome == "failed" else cause.task_id


def descendant(row: MessageRow, cause: Claimed, max_depth: int | None, trace: str | None) -> MessageRow:
    """The row as a message that the handler of `cause` sends."""
    is_handed_over = row.tenant is not None and row.tenant != cause.tenant
    if is_handed_over:
        _check_handing_over(row, cause)
    return MessageRow(
        *row[:8],  # up to the priority
        cause.priority if row.priority is None else row.priority,
        cause.agent,
        None if is_handed_over else cause.key,  # the tenant's mailbox of that key is another one
        cause.message_id,
        # An agent that loops on purpose starts the count again, so that those it calls need no setting.
        0 if max_depth is None else cause.depth + 1,
        cause.after_end and row.task_id == cause.task_id,
        row.wants_reply,
        row.settings,
        trace,
        None,
        row.tenant or cause.tenant,
    )


def _check_handing_over(row: MessageRow, cause: Claimed) -> None:
    """Work of no tenant, such as a schedule's, may begin work for one."""
    if cause.tenant:
        raise Reject(
            f"This handler works for the tenant {cause.tenant!r}, so it cannot publish for {row.tenant!r}. "
            "Leave tenant= out: it is inherited."
        )
    if cause.task_id is not None and (row.task_id == cause.task_id or row.setting("parent")):
        raise Reject(
            f"This task has no tenant, and neither can its messages or its children. To begin work for {row.tenant!r}, "
            "call ctx.start(..., tenant=..., detached=True)."
        )


def finished(
    claim: Claimed,
    *,
    has_state: bool,
    new_state: str | None,
    messages: list[MessageRow] | None,
    reply: Reply,
    outcome: str | None,
    result: str | None,
    spent: str | None,
    keeps_task_open: bool = False,
) -> Finished:
    """`new_state` is None for a state that is unchanged. The reply is kept only if the message was a request."""
    ordinal = (claim.ordinal or 0) + 1 if has_state else None
    text, type_tag, dropped = reply if claim.wants_reply else NO_REPLY
    if claim.wants_reply and outcome is None and not keeps_task_open and began_its_task(claim):
        outcome, result = ("failed", f"The reply of {claim.agent} was {dropped}") if dropped else ("completed", text)
    own = claim.id, claim.token, claim.mailbox, ordinal, new_state, messages or None, text, type_tag, outcome, result
    return Finished._make((*own, dropped, spent))


def began_its_task(claim: Claimed) -> bool:
    return claim.message_id == start_id(claim.task_id) or claim.message_id.startswith(RESTART)


def unfinished(
    claim: Claimed,
    kind: Setback,
    spent: str | None = None,
    delay: float | None = None,
    error: str | None = None,
    traceback: str | None = None,
) -> Unfinished:
    error = error and checks.storable(error, 8000)
    traceback = traceback and checks.storable(traceback, 64_000)
    return Unfinished(claim.id, claim.token, claim.mailbox, kind, delay, error, traceback, spent)


def failed(
    claim: Claimed,
    retry: Retry | None,
    spent: str | None,
    error: str,
    traceback: str | None,
    delay: float | None = None,
    asked: float = 0,
) -> Unfinished:
    """Uses up an attempt. With no `retry`, or no attempt left, the delivery becomes a dead letter."""
    attempt = claim.attempts + 1
    if retry is None or attempt >= retry.attempts:
        return unfinished(claim, "dead", spent, None, error, traceback)
    delay = rest_after(retry, attempt, asked) if delay is None else delay
    return unfinished(claim, "retry", spent, delay, error, traceback)
