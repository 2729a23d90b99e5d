"""What a handler may learn of a delivery to its own mailbox that was withdrawn."""

import json
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from postbus._db.statements import Statements
from postbus._engine.context import Context
from postbus._engine.run import Run
from postbus._model.error_logs import without_text
from postbus._model.errors import DatabaseUnavailable
from postbus._model.message import Message

log = logging.getLogger("postbus")
sql = Statements(__file__)


class StoppedStep(NamedTuple):
    is_done: bool  # if not, it is unsafe to repeat and its outcome is unknown
    result: Any


async def stopped_message(ctx: Context, message_id: str, handler: Callable[..., Any]) -> Message | None:
    """The message as the interventions would have given it to that handler. None if they would not, or in a rerun."""
    run, declaration = ctx._run, ctx._run.agents[ctx.agent]
    if not isinstance(run, Run):
        return None
    rows = await run.fetch(sql.stopped_message, (message_id, list(declaration.routing.types)), may_write=False)
    if not rows:
        return None
    claim = ctx._claim._replace(**rows[0])
    payload, dropped = claim.payload or "", None
    try:
        if claim.unchecked in declaration.chain.outgoing_kinds:
            payload, dropped = await run.resources.late_checks.passed(declaration, claim)
        if dropped:
            return None
        message: Message
        message, dropped = await declaration.receive(claim, payload)
        is_meant = not dropped and declaration.routing.matching_handler(message, claim.topic).function is handler
    except DatabaseUnavailable:
        raise
    except Exception as error:  # the message cannot be mended any more, and must not stop all that follow it
        log.warning("%s passes over the withdrawn message %r: %s.", ctx.agent, message_id, without_text(error))
        return None
    return message if is_meant else None


async def stopped_steps(ctx: Context, message_id: str) -> dict[str, StoppedStep]:
    """The steps that have had or may have had an effect, by name and in the order in which they were stored."""
    rows = await ctx.fetch(sql.stopped_steps, message_id, ctx.agent, ctx.key)
    return {name: StoppedStep(is_done, json.loads(result or "null")) for name, is_done, result in rows}
