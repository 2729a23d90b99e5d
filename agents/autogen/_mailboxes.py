"""Core agents on the bus: each AutoGen type is a Postbus agent, and each of its keys a mailbox."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any

from autogen_core import Agent, AgentId, CancellationToken, TopicId

from postbus import AskFailed, DatabaseUnavailable, InvalidInput
from postbus._model import addressing, checks
from postbus._model.rows import MessageRow
from postbus.agents.autogen._calls import Call, request_id
from postbus.agents.autogen._delivery import Delivery
from postbus.agents.autogen._host import Host
from postbus.agents.autogen._letters import BODY, Letter
from postbus.agents.autogen._loss import LossCheck
from postbus.agents.autogen._outcomes import EXITS, Outcome, error_of, raised, result_of, returned
from postbus.agents.autogen._pipeline import Pipeline
from postbus.agents.autogen._scope import Scope, current_scope, derived_id
from postbus.agents.autogen._signals import Signals
from postbus.agents.autogen._states import States
from postbus.agents.autogen._tokens import Tokens
from postbus.agents.autogen._values import Codec, dumps

log = logging.getLogger("postbus")

_FIRST = "SELECT topic, key, type, recipient, payload FROM postbus.outbox WHERE message_id = $1"
_INHERIT_STEPS = "UPDATE postbus._steps SET delivery_id = $2, message_id = $3 WHERE delivery_id = $1 AND kind = 'step'"


class Mailboxes:
    def __init__(
        self,
        namespace: str,
        host: Host,
        codec: Codec,
        pipeline: Pipeline,
        loss: LossCheck,
        agent: Callable[[AgentId], Awaitable[Agent]],
        on_unhandled: Callable[[BaseException], None],
    ) -> None:
        self.prefix = f"{namespace}."
        self.states = States(codec)
        self._host = host
        self._codec = codec
        self._pipeline = pipeline
        self._loss = loss
        self._agent = agent
        self._on_unhandled = on_unhandled
        self._tokens = Tokens(host, self._open_signals)
        self._signals: Signals | None = None
        self._errors: dict[str, BaseException | None] = {}  # by request, for callers in this process

    async def declare(self, agent_type: str) -> None:
        name = checks.text("The namespace with the agent type", self.prefix + agent_type, checks.MAX_NAME_BYTES)
        await self._host.declare(name, partial(self._receive, agent_type), has_state=True)

    async def close(self) -> None:
        if self._signals:
            await self._signals.close()

    # Sending.

    async def post(self, letter: Letter, key: str, token: CancellationToken, also: list[AgentId]) -> None:
        """`also` are those that no stored subscription stands for."""
        scope = current_scope()
        row = self._row(scope, letter, key)
        copies = [
            row._replace(message_id=derived_id(key, str(id)), recipient=self.prefix + id.type, key=id.key)
            for id in also
        ]
        for each in (row, *copies):
            if scope:
                scope.delivery.post(each)
            self._tokens.follow(token, each.message_id, str(each.task_id), scope.delivery if scope else None)
        if scope is None:
            await self._start(row, letter, copies)

    async def record_drop(self, letter: Letter, key: str, reason: str) -> None:
        """Without its content, which may be why it was dropped, and under an id that blocks no second try."""
        scope = current_scope()
        row = self._row(scope, replace(letter, message=None), derived_id(key, "dropped"))
        row = row._replace(type=letter.type, dropped=checks.storable(reason, 8000))
        if scope:
            scope.delivery.post(row)
        else:
            await self._host.store(row._replace(message_id=addressing.new_id(), task_id=None))

    async def request(self, letter: Letter, key: str, token: CancellationToken) -> Any:
        scope = current_scope()
        row = self._row(scope, letter, await request_id(scope.delivery, key) if scope else key)
        row = row._replace(wants_reply=True)
        self._tokens.follow(token, row.message_id, str(row.task_id), scope.delivery if scope else None)
        self._errors[row.message_id] = None
        try:
            if scope is None:
                outcome = await self._ask_from_outside(row, letter)
            elif letter.to == scope.agent:
                outcome = await self._reenter(scope, row.message_id, json.loads(row.payload))
            else:
                outcome = await self._call(scope, row, str(letter.to))
        finally:
            error = self._errors.pop(row.message_id, None)
        if error and "error" in outcome:
            raise error
        return result_of(self._codec, outcome)

    def _row(self, scope: Scope | None, letter: Letter, key: str) -> MessageRow:
        stored, to = letter.stored(self._codec), letter.to
        address: dict[str, Any] = {"topic": self.prefix + to.type}
        if isinstance(to, TopicId):
            address["key"] = to.source
        else:
            address |= {"to": self.prefix + to.type, "key": to.key}
            if scope and scope.agent:
                stored["callers"] = scope.callers | {str(scope.agent): (key, scope.delivery.claim.id)}
        payload = dumps(stored)
        if len(payload.encode()) > checks.MAX_VALUE_BYTES:
            raise InvalidInput(f"The {letter.type} is over {checks.MAX_VALUE_BYTES >> 20} MiB. Send a reference.")
        if scope is None:
            row = addressing.starting((letter.type, payload), task_id=key, **address)
            return row._replace(task_settings='{"idle_outcome": "completed"}')
        row = scope.delivery.row(letter.type, payload, id=key, **address)
        # The bus skips the mailbox that publishes. AutoGen skips it only if it is named as the sender.
        return row if letter.sender == scope.agent else row._replace(sender_key=None)

    async def _start(self, row: MessageRow, letter: Letter, copies: list[MessageRow]) -> None:
        await self._host.store(row, *copies)
        first = (await (await self._host.connections()).db.fetch(_FIRST, row.message_id))[0]
        if first["payload"] == row.payload:
            return
        if tuple(first)[:4] != (row.topic, row.key, row.type, row.recipient):
            raise InvalidInput(
                f"The message_id {row.task_id!r} names a job that began with a {first['type']} for "
                f"{first['topic']}/{first['key']}. Give each message an id of its own, or none."
            )
        before = self._codec.decode(json.loads(first["payload"])[BODY])
        if self._codec.fingerprint(before) != self._codec.fingerprint(letter.message):
            log.warning("The message_id %r was used before, with other content. The first counts.", row.task_id)

    async def _call(self, scope: Scope, row: MessageRow, callee: str) -> Outcome:
        """A call in a task of its own may outlive its handler. It then has no mailbox, and only awaits the answer."""
        run = scope.delivery.run
        call = asyncio.create_task(Call(scope, row, await self._open_signals(), self._reenter).make(callee))
        try:
            if run.task:
                with self._host.lending_slot(run):
                    await asyncio.wait([call, run.task], return_when=asyncio.FIRST_COMPLETED)
        finally:
            call.cancel()
            await asyncio.wait([call])
        if not call.cancelled() or run.interrupted or not run.effects.closed:
            return call.result()
        await self._host.store(row)
        return await self._answer(row)

    async def _ask_from_outside(self, row: MessageRow, letter: Letter) -> Outcome:
        await self._start(row, letter, [])
        return await self._answer(row)

    async def _answer(self, row: MessageRow) -> Outcome:
        answer = await self._host.watching((await self._host.connections()).answer(row.message_id))
        if answer["result"] is None:
            raise AskFailed(answer["error"])
        outcome: Outcome = json.loads(answer["result"])
        return outcome

    # Handling.

    async def _receive(
        self, agent_type: str, delivery: Delivery, stored: dict[str, Any], state: str | None
    ) -> tuple[Outcome | None, str | None]:
        outcome, state = await self._deliver(agent_type, delivery, stored, state)
        claim, effects = delivery.claim, delivery.run.effects
        if claim.message_id == f"postbus.start:{claim.task_id}":
            reply = outcome if outcome and claim.wants_reply else {}
            if "error" in reply:
                effects.outcome, effects.result = "idle:failed", reply["error"]["summary"]
            else:
                effects.outcome, effects.result = "idle:completed", dumps(reply["value"]) if reply else None
        return outcome, state

    async def _deliver(
        self, agent_type: str, delivery: Delivery, stored: dict[str, Any], state: str | None
    ) -> tuple[Outcome | None, str | None]:
        claim, id = delivery.claim, AgentId(agent_type, delivery.claim.key)
        if BODY not in stored:
            raise InvalidInput(f"{claim.agent} is an AutoGen agent. Send to it through a DurableRuntime.")
        if "topic" in stored and stored.get("from") == str(id):
            return None, state or "null"
        if failure := stored.get("failed"):
            await delivery.db.fetch(_INHERIT_STEPS, failure["delivery"], claim.id, claim.message_id)
            if not await delivery.failures():
                raise error_of(self._codec, failure)
            delivery.replays = failure["replays"] + 1
        try:
            agent = await self._agent(id)
        except Exception as error:
            if not claim.wants_reply:
                self._on_unhandled(error)
                raise
            return self._raised(claim.message_id, error), state or "null"

        origin = failure["origin"] if failure else derived_id(claim.message_id, str(id))
        scope = Scope(delivery=delivery, codec=self._codec, origin=origin, agent=id, callers=stored.get("callers", {}))
        letter = Letter.read(self._codec, stored)
        async with self.states.changing(agent, state):
            outcome = await self._handle(scope, claim.message_id, agent, letter)
            state = await self.states.save(agent)
        if outcome and "error" in outcome and not letter.is_request:
            # On AutoGen what it did before it raised stands, so that commits. A copy becomes the dead letter.
            failure = outcome | {"delivery": claim.id, "origin": origin, "replays": delivery.replays}
            payload = dumps(stored | {"failed": failure})
            delivery.post(delivery.row(claim.type, payload, topic=claim.topic, to=claim.agent, key=claim.key))
        return outcome, state

    async def _reenter(self, outer: Scope, id: str, stored: dict[str, Any]) -> Outcome:
        assert outer.agent
        scope = Scope(
            delivery=outer.delivery,
            codec=self._codec,
            origin=id,
            prefix=f"{derived_id(id)[:8]}/",
            agent=outer.agent,
            callers=stored["callers"],
        )
        return await self._handle(scope, id, await self._agent(outer.agent), Letter.read(self._codec, stored)) or {}

    async def _handle(self, scope: Scope, id: str, agent: Agent, letter: Letter) -> Outcome | None:
        with self._tokens.of(scope.delivery, id) as token, scope.entered():
            try:
                with self._loss.watching(agent):
                    value = await self._pipeline.handle(agent, letter, token)
            except (DatabaseUnavailable, *EXITS):
                raise
            except BaseException as error:
                task = asyncio.current_task()
                if scope.delivery.run.interrupted or (task and task.cancelling()):
                    raise
                if letter.is_request:
                    return self._raised(id, error)
                if isinstance(error, asyncio.CancelledError) and token.is_cancelled():
                    return None
                self._on_unhandled(error)
                return raised(self._codec, error)
        return returned(self._codec, value) if letter.is_request else None

    def _raised(self, request: str, error: BaseException) -> Outcome:
        if request in self._errors:
            self._errors[request] = error
        return raised(self._codec, error)

    async def _open_signals(self) -> Signals:
        connections = await self._host.connections()
        if self._signals is None or self._signals.connections is not connections:
            self._signals = Signals(connections)
        return self._signals
