"""Two agents that trace to a file and log, for worker processes."""

import logging
import os
from pathlib import Path

from opentelemetry import propagate, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

from postbus import Agent, Bus, DeliveryFailed, Message, Reject, Retry, handler

provider = TracerProvider()
spans = (Path(os.environ["TEST_FOLDER"]) / "spans").open("a")
exporter = ConsoleSpanExporter(out=spans, formatter=lambda span: span.to_json(indent=None) + "\n")
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)


class Order(Message):
    text: str


class Shipment(Message):
    text: str


class Shop(Agent):
    @handler(retry=Retry(delay=0.01))
    async def on_order(self, message: Order, ctx):
        await ctx.step("price", lambda: logging.getLogger(__name__).info("Pricing"))
        if ctx.attempt == 1:
            raise ConnectionError("try again")
        ctx.publish(Shipment(text=message.text))

    @handler
    async def on_failure(self, message: DeliveryFailed, ctx):
        ctx.complete()


class Depot(Agent):
    @handler
    async def on_shipment(self, message: Shipment, ctx):
        raise Reject("no van")


bus = Bus(agents=[Shop, Depot])


def start(tenant):
    headers = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "tracestate": "ot=th:c"}
    with trace.get_tracer("test").start_as_current_span("request", propagate.extract(headers)):
        bus.blocking.start(Order(text="confidential"), task_id="job", tenant=tenant).result(60)
