"""`send_message` from one handler to another.

The caller keeps its mailbox while it waits. So a call back to it cannot join that mailbox's line: it is left as a
signal under the caller's outstanding request, and the caller handles it in the midst of its wait. Its changes commit
with the caller's own, so a later run of the caller handles it again.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from postbus import AskFailed
from postbus._model.rows import MessageRow
from postbus.agents.autogen._delivery import Delivery
from postbus.agents.autogen._outcomes import Outcome
from postbus.agents.autogen._scope import Scope
from postbus.agents.autogen._signals import Signals

# Handles a stored letter, with the given id, in a scope inside the given one.
Reenter = Callable[[Scope, str, dict[str, Any]], Awaitable[Outcome]]

_ANSWERED = """SELECT message_id FROM postbus.inbox WHERE message_id = ANY ($1) AND reply ^@ '{"value"' LIMIT 1"""
_HAS_LEFT = """
SELECT NOT EXISTS (SELECT FROM postbus._deliveries WHERE id = $1 AND state <> 'dead')
    AND NOT EXISTS (SELECT FROM postbus._signals WHERE task_id = $2 AND name = $3)
"""
# The bus finds a cycle of requests. One that passes through a call back shows as a path to an earlier caller.
_BREAK_CYCLE = """
SELECT postbus._withdraw_deliveries(array(SELECT id FROM postbus._deliveries WHERE message_id = $2 AND wants_reply),
    format('Wait cycle: %s. Each holds its mailbox while it waits for the next.', path))
FROM unnest($1::bigint[]) caller, postbus._wait_cycle(caller, $2) path WHERE path IS NOT NULL LIMIT 1
"""


async def request_id(delivery: Delivery, key: str) -> str:
    """A replay keeps the answers that it got before, and asks again where it got an exception."""
    ids = [key, *(f"{key}.{n + 1}" for n in range(delivery.replays))]
    return (delivery.replays and await delivery.db.value(_ANSWERED, ids)) or ids[-1]


class Call:
    def __init__(self, scope: Scope, row: MessageRow, signals: Signals, reenter: Reenter) -> None:
        self._scope = scope
        self._delivery = scope.delivery
        self._row = row
        self._id = row.message_id
        self._signals = signals
        self._reenter = reenter
        self._served: set[str] = set()

    async def make(self, callee: str) -> Outcome:
        self._delivery.flush()
        await self._delivery.flushed()
        if self._scope.agent is None:
            return await self._ask()
        if self._delivery.is_rerun:
            for call in await self._signals.so_far(self._delivery, f"autogen.call:{self._id}"):
                self._served.add(call["id"])
                await self._serve(call)
        try:
            async with asyncio.TaskGroup() as group:
                listening = group.create_task(self._listen(group))
                waiting = self._scope.callers.get(callee)
                outcome = (waiting and await self._call_back(*waiting)) or await self._ask()
                listening.cancel()
        except BaseExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return outcome

    async def _listen(self, group: asyncio.TaskGroup) -> None:
        while True:
            for call in await self._signals.beyond(self._delivery, f"autogen.call:{self._id}", len(self._served)):
                if call["id"] not in self._served:
                    self._served.add(call["id"])
                    group.create_task(self._serve(call))

    async def _serve(self, call: dict[str, Any]) -> None:
        outcome = await self._reenter(self._scope, call["id"], call["letter"])
        self._delivery.flush()
        await self._delivery.flushed()
        await self._signals.send(self._delivery, f"autogen.reply:{call['id']}", "reply", outcome)

    async def _call_back(self, request: str, holder: int) -> Outcome | None:
        """None if that caller has ended without an answer, and so freed its mailbox."""
        delivery, reply = self._delivery, f"autogen.reply:{self._id}"
        call = {"id": self._id, "letter": json.loads(self._row.payload)}
        await self._signals.send(delivery, f"autogen.call:{request}", self._id, call)
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    outcome: Outcome = (await self._signals.beyond(delivery, reply, 0))[0]
                    return outcome
            if await delivery.db.value(_HAS_LEFT, holder, delivery.claim.task_id, reply):
                return None

    async def _ask(self) -> Outcome:
        delivery, name = self._delivery, f"ask:{self._row.type}:{self._id}"
        callers = [holder for _, holder in self._scope.callers.values()]
        messages: list[MessageRow] | None = [self._row]
        pause = 0.5
        try:
            # Each write looks for the answer, and for a cycle.
            while state := await delivery.write(name, "ask", "waiting", awaits=self._id, messages=messages):
                if state.status != "waiting":
                    break
                try:
                    async with asyncio.timeout(pause):
                        await self._signals.connections.answer(self._id)
                except TimeoutError:
                    if delivery.claim.id in callers:
                        await delivery.db.fetch(_BREAK_CYCLE, callers, self._id)
                messages, pause = None, min(pause * 2, 10)
        except asyncio.CancelledError:
            if not delivery.run.effects.closed:
                delivery.write(name, "ask", "abandoned", awaits=self._id).cancel()
            raise
        if state is None or state.result is None:
            raise AskFailed(state and state.error)
        outcome: Outcome = json.loads(state.result)
        return outcome
