"""Asks a person whether a tool call may go ahead."""

import logging
from datetime import timedelta
from typing import Any

from pydantic_ai import ToolCallPart, ToolDenied

from postbus.agents.assistant._scope import Scope, digest, name_part

log = logging.getLogger("postbus")


async def decision(
    scope: Scope, place: str, call: ToolCallPart, timeout: float | timedelta | None
) -> bool | ToolDenied:
    ctx, tool, arguments = scope.ctx, name_part(call.tool_name), call.args_as_dict()
    # With the arguments in it, an answer to one call can never release another.
    asked = scope.unique("approval", f"{place}/{tool}:{name_part(call.tool_call_id)}@{digest(arguments)}")
    signal = f"approve:{tool}:{ctx.idempotency_key(asked)[:12]}"

    async def request() -> dict[str, Any]:
        return {"tool": call.tool_name, "arguments": arguments}

    await ctx.step(signal, request)  # the view postbus.approvals finds it by this name
    while True:
        try:
            answer = await ctx.wait_for(signal, timeout=timeout)
        except TimeoutError:
            return ToolDenied("Nobody approved this call in time, so it was not made.")
        approved, reason = (answer.get("approved"), answer.get("reason")) if isinstance(answer, dict) else (answer, "")
        if approved is True:
            return True
        if approved is False:
            return ToolDenied("A person refused this call" + (f": {reason}" if reason else "."))
        log.warning('%s still waits: its answer must be true, false or {"approved": ..., "reason": ...}.', signal)
