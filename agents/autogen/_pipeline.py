"""What AutoGen's runtime does around each message: intervention handlers, spans and logged events."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from autogen_core import (
    EVENT_LOGGER_NAME,
    ROOT_LOGGER_NAME,
    Agent,
    AgentId,
    CancellationToken,
    DropMessage,
    InterventionHandler,
    MessageHandlerContext,
)
from autogen_core._telemetry import MessageRuntimeTracingConfig, TraceHelper, get_telemetry_grpc_metadata
from autogen_core.exceptions import MessageDroppedException
from autogen_core.logging import (
    DeliveryStage,
    MessageDroppedEvent,
    MessageEvent,
    MessageHandlerExceptionEvent,
    MessageKind,
)
from opentelemetry.context import attach, detach, get_current
from opentelemetry.trace import Span, TracerProvider
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from postbus import InvalidInput
from postbus.agents.autogen._letters import Letter
from postbus.agents.autogen._outcomes import INTERRUPTIONS
from postbus.agents.autogen._values import Codec, dumps

log = logging.getLogger(ROOT_LOGGER_NAME)
events = logging.getLogger(EVENT_LOGGER_NAME)


class Pipeline:
    def __init__(self, codec: Codec, handlers: Sequence[InterventionHandler], tracers: TracerProvider | None) -> None:
        self._codec = codec
        self._handlers = handlers
        self._tracer = TraceHelper(tracers, MessageRuntimeTracingConfig("DurableRuntime"))

    def creating(self, letter: Letter) -> AbstractContextManager[Span]:
        self._note(letter.message, letter.sender, letter.to, _kind(letter), DeliveryStage.SEND)
        return self._tracer.trace_block("create", letter.to, None, extraAttributes={"message_type": letter.type})

    async def intercept(self, letter: Letter, token: CancellationToken) -> None:
        """Rewrites the letter in place, or raises MessageDroppedException or what a handler raised."""
        letter.trace = get_telemetry_grpc_metadata()
        for handler in self._handlers:
            with self._tracer.trace_block("intercept", type(handler).__name__, letter.trace):
                context = letter.context(token)
                if isinstance(letter.to, AgentId):
                    hook = "on_send"
                    verdict = await handler.on_send(letter.message, message_context=context, recipient=letter.to)
                else:
                    hook, verdict = "on_publish", await handler.on_publish(letter.message, message_context=context)
            self._judge(verdict, hook, letter.message, letter.sender, letter.to, _kind(letter))
            letter.message = verdict

    async def handle(self, agent: Agent, letter: Letter, token: CancellationToken) -> Any:
        receiver = agent.id if letter.is_request else None
        self._note(letter.message, letter.sender, receiver, _kind(letter), DeliveryStage.DELIVER)
        parent = letter.trace or None
        with (
            _within(letter.trace),
            self._tracer.trace_block("send" if letter.is_request else "publish", letter.to, parent),
            self._tracer.trace_block("process", agent.id, parent) as span,
            MessageHandlerContext.populate_context(agent.id),
        ):
            if span.is_recording():
                span.set_attributes(self._attributes(agent, letter))
            try:
                value = await agent.on_message(letter.message, ctx=letter.context(token))
            except INTERRUPTIONS:
                raise
            except BaseException as error:
                if not letter.is_request:
                    log.error("%s raised on a published %s.", agent.id, letter.type, exc_info=True)
                if events.isEnabledFor(logging.INFO):
                    payload = self._payload(letter.message)
                    events.info(MessageHandlerExceptionEvent(payload=payload, handling_agent=agent.id, exception=error))
                raise
        if letter.is_request:
            self._note(value, agent.id, letter.sender, MessageKind.RESPOND, DeliveryStage.SEND)
        return value

    async def respond(self, value: Any, callee: AgentId, caller: AgentId | None) -> Any:
        for handler in self._handlers:
            verdict = await handler.on_response(value, sender=callee, recipient=caller)
            self._judge(verdict, "on_response", value, callee, caller, MessageKind.RESPOND)
            value = verdict
        with self._tracer.trace_block("ack", caller, None):
            self._note(value, callee, caller, MessageKind.RESPOND, DeliveryStage.DELIVER)
        return value

    def _judge(self, verdict: Any, hook: str, message: Any, sender: AgentId | None, to: Any, kind: MessageKind) -> None:
        if verdict is None and message is not None:
            text = f"An intervention handler's {hook} returned None. Return the message, or DropMessage."
            warnings.warn(text, RuntimeWarning, stacklevel=2)
        if verdict is DropMessage or isinstance(verdict, DropMessage):
            events.info(MessageDroppedEvent(payload=self._payload(message), sender=sender, receiver=to, kind=kind))
            raise MessageDroppedException

    def _note(self, message: Any, sender: AgentId | None, to: Any, kind: MessageKind, stage: DeliveryStage) -> None:
        if events.isEnabledFor(logging.INFO):
            payload = self._payload(message)
            events.info(MessageEvent(payload=payload, sender=sender, receiver=to, kind=kind, delivery_stage=stage))

    def _attributes(self, agent: Agent, letter: Letter) -> dict[str, str]:
        context = {
            "sender": str(letter.sender),
            "topic_id": str(None if letter.is_request else letter.to),
            "is_rpc": letter.is_request,
            "message_id": letter.id,
        }
        return {
            **({"sender_agent_type": letter.sender.type} if letter.sender else {}),
            "recipient_agent_type": agent.id.type,
            "recipient_agent_class": type(agent).__name__,
            "message_context": dumps(context),
            "message": self._payload(letter.message),
        }

    def _payload(self, message: Any) -> str:
        try:
            return dumps(self._codec.encode(message))
        except InvalidInput as error:
            return str(error)


@contextmanager
def _within(trace: dict[str, str]) -> Iterator[None]:
    """AutoGen only links a handler's spans to the sender's. On another worker they would begin a new trace."""
    outer = attach(TraceContextTextMapPropagator().extract(trace, get_current()))
    try:
        yield
    finally:
        detach(outer)


def _kind(letter: Letter) -> MessageKind:
    return MessageKind.DIRECT if letter.is_request else MessageKind.PUBLISH
