"""Core agents on the bus: each AutoGen type is a Postbus agent, and each of its keys a mailbox."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

from autogen_core import Agent, AgentId, CancellationToken, TopicId

from postbus import Conflict, DatabaseUnavailable, DeclarationError, InvalidInput
from postbus._engine.hosting import (
    Handled,
    Host,
    HostedRun,
    MessageRow,
    checks,
    new_id,
    old_step_names,
    opening_message,
)
from postbus.agents.autogen._base import BaseRuntime
from postbus.agents.autogen._calls import Exchange, request_id
from postbus.agents.autogen._cancellations import Cancellations
from postbus.agents.autogen._envelope import BODY, MessageEnvelope
from postbus.agents.autogen._identity import are_alike
from postbus.agents.autogen._outcomes import EXITS, Outcome, error_of, raised
from postbus.agents.autogen._scope import Caller, Scope, current_scope, derived_id
from postbus.agents.autogen._second_tries import Overtaken, states_of_failure, taken_back
from postbus.agents.autogen._states import States
from postbus.agents.autogen._tenants import current_tenant, taken_by_another
from postbus.agents.autogen._values import dumps


class Mailboxes:
    def __init__(
        self, namespace: str, runtime: BaseRuntime, host: Host, on_unhandled: Callable[[BaseException], None]
    ) -> None:
        self.prefix = f"{namespace}."
        self.states = States(runtime._codec)
        self._runtime = runtime
        self._host = host
        self._codec = runtime._codec
        self._on_unhandled = on_unhandled
        self._cancellations = Cancellations(host)
        self._versions: dict[str, str] = {}  # of the code, by agent type
        self._errors: dict[str, BaseException | None] = {}  # by request, for callers in this process

    async def declare(self, agent_type: str, version: str) -> None:
        name = checks.text("The namespace with the agent type", self.prefix + agent_type, checks.MAX_NAME_BYTES)
        self._versions.setdefault(agent_type, version)
        await self._host.declare(name, partial(self._receive, agent_type), has_state=True)

    # Sending.

    async def publish(self, envelope: MessageEnvelope, token: CancellationToken, also: list[AgentId]) -> None:
        """`also` are the recipients that no stored subscription stands for."""
        scope = current_scope()

        def rows_for(identity: str | None) -> list[MessageRow]:
            key = derived_id(scope.origin, identity) if scope and identity else envelope.key
            row = self._row(scope, envelope, key)
            copies = (
                row._replace(recipient=self.prefix + id.type, key=id.key, message_id=derived_id(key, str(id)))
                for id in also
            )
            return [row, *copies]

        if scope and envelope.call:
            rows = await scope.run.publish(envelope.call, rows_for)
        else:
            rows = rows_for(None)
            for row in rows:
                if scope:
                    scope.run.send(row)
        for row in rows:
            self._cancellations.follow(token, row, scope.run if scope else None)
        if scope is None:
            await self._start(envelope, *rows)

    async def record_drop(self, envelope: MessageEnvelope, reason: str) -> None:
        """Leaves out the content, which may be why it was dropped, and takes an id that blocks no second try."""
        scope = current_scope()
        row = self._row(scope, replace(envelope, message=None), derived_id(envelope.key, "dropped"))
        row = row._replace(type=envelope.type, dropped=checks.storable(reason, 8000))
        if scope:
            scope.run.send(row)
        else:
            await self._host.publish(row._replace(message_id=new_id(), task_id=None))

    async def request(self, envelope: MessageEnvelope, token: CancellationToken) -> Any:
        scope, sent = current_scope(), list[MessageRow]()

        def row_for(key: str) -> MessageRow:
            sent.append(row := self._row(scope, envelope, key)._replace(wants_reply=True))
            self._cancellations.follow(token, row, scope.run if scope else None)
            self._errors[row.message_id] = None
            return row

        try:
            if scope is None:
                await self._start(envelope, row := row_for(envelope.key))
                outcome = await self._answer(row)
            elif not (outcome := await self._unless_ended(scope, partial(self._call, scope, envelope, row_for))):
                await self._host.publish(row := sent[0] if sent else row_for(envelope.key))
                outcome = await self._answer(row)
        finally:
            error = self._errors.pop(sent[0].message_id, None) if sent else None
        if "error" in outcome:
            raise error or error_of(self._codec, outcome)
        return self._codec.decode(outcome["value"])

    def _row(self, scope: Scope | None, envelope: MessageEnvelope, key: str) -> MessageRow:
        stored, to = envelope.stored(self._codec), envelope.to
        topic = self.prefix + to.type
        recipient, mailbox = (None, to.source) if isinstance(to, TopicId) else (topic, to.key)
        if recipient and scope and scope.agent:
            stored["callers"] = scope.callers | {str(scope.agent): Caller(key, scope.run.delivery_id)}
        payload = dumps(stored)
        if len(payload.encode()) > checks.MAX_VALUE_BYTES:
            raise InvalidInput(f"The {envelope.type} is over {checks.MAX_VALUE_BYTES >> 20} MiB. Send a reference.")
        tenant = current_tenant()
        if scope is None:  # AutoGen has no call that ends a job
            return opening_message(
                key, envelope.type, payload, topic, key=mailbox, to=recipient, tenant=tenant, ends_when_idle=True
            )
        if tenant != scope.run.ctx.tenant:
            raise InvalidInput(
                f"This handler's job has no tenant, and neither can its messages. Send the one for {tenant!r} from "
                "outside a handler, or begin a team's run for it."
            )
        row = scope.run.descendant(envelope.type, payload, topic, key=mailbox, to=recipient, id=key)
        # The bus skips the mailbox that publishes. AutoGen skips it only if it is named as the sender.
        return row if envelope.sender == scope.agent else row._replace(sender_key=None)

    async def _start(self, envelope: MessageEnvelope, row: MessageRow, *copies: MessageRow) -> None:
        await self._host.publish(row, *copies)
        first = await self._host.first_message(str(row.task_id))
        if first and first.tenant != (row.tenant or ""):
            raise taken_by_another("message_id", str(row.task_id))
        if first is None or first.payload == row.payload:
            return
        if (first.topic, first.key, first.type, first.recipient) != (row.topic, row.key, row.type, row.recipient):
            raise Conflict(
                f"The message_id {row.task_id!r} names a job that began with a {first.type} for "
                f"{first.topic}/{first.key}. Give each message an id of its own, or none."
            )
        before = self._codec.decode(json.loads(first.payload)[BODY])
        if not are_alike(self._codec, before, envelope.message):
            raise Conflict(
                f"The message_id {row.task_id!r} was used before, with other content. "
                "Give each message an id of its own, or none."
            )

    async def _unless_ended(self, scope: Scope, work: Callable[[], Awaitable[Outcome]]) -> Outcome:
        """A call in a task of its own may outlive its handler. It then has no mailbox, and the outcome is empty."""
        call = scope.run.sections.in_callers_place(work)
        try:
            await scope.run.wait_unless_ended(call)
        finally:
            call.cancel()
            await asyncio.wait([call])
        return call.result() if not call.cancelled() or scope.run.is_interrupted or not scope.run.has_ended else {}

    async def _call(self, scope: Scope, envelope: MessageEnvelope, row_for: Callable[[str], MessageRow]) -> Outcome:
        async def exchange(key: str, failed: str | None = None) -> Outcome:
            if failed:  # the callee must know what its first try has done
                for reply in (await scope.run.replies([derived_id(scope.origin, failed)])).values():
                    envelope.failed = json.loads(reply).get("failed")
            row = row_for(key)
            if envelope.to == scope.agent:
                return await self._reenter(scope, row.message_id, json.loads(row.payload))
            return await Exchange(scope, row, self._reenter).make(str(envelope.to))

        if scope.run.has_ended and not scope.run.is_interrupted:
            return {}
        if envelope.call is None:
            return await exchange(await request_id(scope.run, envelope.key))
        return await scope.run.sections.ask(
            envelope.call,
            lambda identity, failed: exchange(derived_id(scope.origin, identity), failed),
            lambda outcome: "error" in outcome,
        )

    async def _answer(self, row: MessageRow) -> Outcome:
        return dict(json.loads(await self._host.watching(self._host.answer(row.message_id))))

    # Handling.

    async def _receive(self, agent_type: str, run: HostedRun, stored: dict[str, Any], state: str | None) -> Handled:
        handled = await self._deliver(AgentId(agent_type, run.ctx.key), run, stored, state)
        if run.opens_task:  # the job ends with the reply to its first message, if that is a request
            reply = handled.reply if run.wants_reply else None
            if reply and "error" in reply:
                run.propose_outcome("failed", reply["error"]["summary"])
            else:
                run.propose_outcome("completed", dumps(reply["value"]) if reply else None)
        return handled

    async def _deliver(self, id: AgentId, run: HostedRun, stored: dict[str, Any], state: str | None) -> Handled:
        ctx = run.ctx
        if BODY not in stored:
            raise InvalidInput(f"{ctx.agent} is an AutoGen agent. Send to it through a DurableRuntime.")
        if "topic" in stored and stored.get("from") == str(id):
            return Handled(None, state or "null")
        failure, before = stored.get("failed"), state
        is_copy = failure and "error" in failure and not await run.failures()
        if failure and state and "undo" in failure and not is_copy:
            try:
                before = taken_back(id, failure, state)
            except Overtaken as refusal:
                if not run.wants_reply:
                    raise
                # The caller's next replay must send the failure again.
                return Handled(self._raised(ctx.message_id, refusal) | {"failed": failure}, state)
        if failure:
            # Version 0.1.0 stored no earlier state, so its handlers run again on another, and their calls may differ.
            await run.inherit_steps(failure["delivery"], excused="changed" not in failure)
            if is_copy:
                raise error_of(self._codec, failure)
            run.replays = failure["replays"] + 1
        run.begin(self._versions[id.type])
        old_steps: Collection[str] | None = set(old_step_names(ctx))
        if not old_steps and not (failure and "changed" not in failure):
            old_steps = None
        try:
            agent = await self._runtime._agent(id)
        except Exception as error:
            if not run.wants_reply:
                self._on_unhandled(error)
                raise
            again = {"failed": failure} if failure else {}
            return Handled(self._raised(ctx.message_id, error) | again, state or "null")

        origin = failure["origin"] if failure else derived_id(ctx.message_id, str(id))
        envelope = MessageEnvelope.read(self._codec, ctx.message_id, stored)
        before = before or self.states.first(agent)
        async with self.states.changing(agent, before, run) as turn:
            scope = Scope(run=run, codec=self._codec, origin=origin, agent=id, callers=_callers(stored))
            scope.old_steps, scope.keeper = old_steps, self.states.keeper(agent)
            scope.allow_truncated = self._runtime._allow_truncated
            outcome = await self._handle(scope, agent, envelope)
            try:
                state = await self.states.save(agent, turn)
            except DeclarationError as refusal:
                if not run.wants_reply:
                    self._on_unhandled(refusal)
                raise
        if outcome and "error" in outcome and not (envelope.is_request and run.opens_task):
            # On AutoGen what a handler did before it raised stands, so that commits.
            failure = {"delivery": run.delivery_id, "origin": origin, "replays": run.replays}
            failure |= states_of_failure(before, state)
            if old_steps is None:  # version 0.1.0 stored no such key
                failure["changed"] = state != before
            await run.flush()  # a replay must know what was published
            if envelope.is_request:  # a replay of the caller sends this back
                return Handled(outcome | {"failed": failure}, state)
            payload = dumps(stored | {"failed": outcome | failure})  # this copy becomes the dead letter
            run.send(run.descendant(run.message_type, payload, ctx.topic, key=ctx.key, to=ctx.agent))
        return Handled(outcome, state)

    async def _reenter(self, outer: Scope, id: str, stored: dict[str, Any]) -> Outcome:
        assert outer.agent
        scope = outer.for_call_back(id, _callers(stored))
        agent = await self._runtime._agent(outer.agent)
        return await self._handle(scope, agent, MessageEnvelope.read(self._codec, id, stored), is_call_back=True) or {}

    async def _handle(
        self, scope: Scope, agent: Agent, envelope: MessageEnvelope, *, is_call_back: bool = False
    ) -> Outcome | None:
        with self._cancellations.token_for(scope.run, envelope.key) as token, scope.entered():
            try:
                value = await self._runtime._pipeline.handle(agent, envelope, token)
                await scope.run.sections.finish()
            except (DatabaseUnavailable, *EXITS):
                raise
            except BaseException as error:
                task = asyncio.current_task()
                if scope.run.is_interrupted or scope.run.is_halted or (task and task.cancelling()):
                    raise
                if is_call_back:  # its caller acts on the error, while this delivery may yet run again
                    await scope.run.sections.keep_errors()
                if envelope.is_request:
                    return self._raised(envelope.key, error)
                if isinstance(error, asyncio.CancelledError) and token.is_cancelled():
                    return None
                self._on_unhandled(error)
                return raised(self._codec, error)
        try:
            return {"value": self._codec.encode(value, "The reply")} if envelope.is_request else None
        except InvalidInput as error:
            return raised(self._codec, error)

    def _raised(self, request: str, error: BaseException) -> Outcome:
        if request in self._errors:
            self._errors[request] = error
        return raised(self._codec, error)


def _callers(stored: dict[str, Any]) -> dict[str, Caller]:
    return {name: Caller(*caller) for name, caller in stored.get("callers", {}).items()}
