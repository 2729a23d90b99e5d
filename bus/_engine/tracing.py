"""OpenTelemetry spans in the messaging conventions. A program that sets no tracer provider pays nothing."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from postbus._model import trace_context
from postbus._model.rows import Claimed, MessageRow

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer

_tracer: "Tracer | None" = None


def is_on() -> bool:
    """OpenTelemetry is no dependency of ours: a program that has set it up has imported it."""
    global _tracer
    if _tracer is None and "opentelemetry.trace" in sys.modules:
        from opentelemetry import trace

        if not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            _tracer = trace.get_tracer("postbus")
    return _tracer is not None


def sending(rows: list[MessageRow]) -> AbstractContextManager[list[MessageRow]]:
    """Surrounds a publish from outside a handler. Yields the rows, which now carry its span."""
    return _sending(rows) if rows and is_on() else nullcontext(rows)


@contextmanager
def _sending(rows: list[MessageRow]) -> Iterator[list[MessageRow]]:
    attributes = _attributes("send", rows[0])
    if len(rows) > 1:
        del attributes["messaging.message.id"]
        attributes["messaging.batch.message_count"] = len(rows)
    with _span(f"send {rows[0].topic}", "PRODUCER", attributes):
        parent = _current_trace()
        yield [row._replace(trace=parent) for row in rows]


def created(row: MessageRow, cause: Claimed) -> str | None:
    """The trace of a message that a handler buffers. A worker that traces nothing still passes it on."""
    if not is_on():
        return cause.trace
    with _span(f"create {row.topic}", "PRODUCER", _attributes("create", row) | _tenant(row.tenant or cause.tenant)):
        return _current_trace()


def processing(claim: Claimed) -> "AbstractContextManager[Span]":
    """Surrounds one run of a handler. Every run is a child of the publish, so retries share its trace.

    The conventions ask for a link to the publish as well.
    """
    from opentelemetry.context import Context
    from opentelemetry.trace import Link, get_current_span
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    attributes = _attributes("process", claim) | {
        "messaging.consumer.group.name": claim.agent,
        "postbus.key": claim.key,
        "postbus.attempt": claim.attempts + 1,
    }
    carrier = {name: value for name, value in trace_context.headers(claim.trace).items() if value}
    parent = TraceContextTextMapPropagator().extract(carrier, Context())
    creation = get_current_span(parent).get_span_context()
    links = [Link(creation)] if creation.is_valid else []
    return _span(f"process {claim.topic}", "CONSUMER", attributes, context=parent, links=links)


def step(name: str, tenant: str) -> "AbstractContextManager[Span | None]":
    return _span(f"step {name}", "INTERNAL", {"postbus.step": name} | _tenant(tenant)) if is_on() else nullcontext()


def mark_failed(span: "Span", error_type: str) -> None:
    """Only the class: an error's text may quote a payload."""
    from opentelemetry.trace import StatusCode

    span.set_status(StatusCode.ERROR)
    span.set_attribute("error.type", error_type)


@contextmanager
def _span(name: str, kind: str, attributes: dict[str, Any], **options: Any) -> Iterator["Span"]:
    from opentelemetry.trace import SpanKind

    assert _tracer is not None
    with _tracer.start_as_current_span(
        name,
        kind=SpanKind[kind],
        attributes=attributes,
        record_exception=False,
        set_status_on_exception=False,
        **options,
    ) as span:
        try:
            yield span
        except Exception as error:  # a suspension is a cancellation, and no failure
            mark_failed(span, type(error).__name__)
            raise


def _attributes(operation: str, message: MessageRow | Claimed) -> dict[str, Any]:
    task = {} if message.task_id is None else {"messaging.message.conversation_id": message.task_id}
    return {
        **task,
        **_tenant(message.tenant),
        "messaging.system": "postbus",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": message.topic,
        "messaging.message.id": message.message_id,
        "postbus.message.type": message.type,
    }


def _tenant(tenant: str | None) -> dict[str, str]:
    return {"postbus.tenant": tenant} if tenant else {}


def _current_trace() -> str | None:
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    carrier: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(carrier)
    return trace_context.joined(carrier.get("traceparent"), carrier.get("tracestate"))
