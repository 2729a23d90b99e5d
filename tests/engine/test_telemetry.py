"""One trace across hops, processes and retries; and logs that carry ids but no payloads."""

import json
import logging

import pytest

from postbus import Bus, Reject, log_ids
from postbus._engine.logs import TextFormatter
from tests.support import until
from tests.support.jobs import Go, job

APP = "tests.apps.traced:bus"


def lines(text):
    return [json.loads(line) for line in text.split("\n")[:-1]]


@pytest.mark.parametrize("tenant", ["acme", pytest.param(None, marks=pytest.mark.slow)])
async def test_a_job_is_one_trace_and_its_logs_name_their_delivery(workers, tmp_path, tenant):
    await workers.start(APP, "--agent", "Shop", "--log-format", "json", "--log-level", "debug")
    await workers.start(APP, "--agent", "Depot", "--log-payloads", env={"POSTBUS_LOG_FORMAT": "json"})
    client = await workers.python("-c", f"from tests.apps import traced; traced.start({tenant!r})")
    assert await client.wait() == 0

    spans = await until(lambda: len(found := lines((tmp_path / "spans").read_text())) == 8 and found)
    names = {span["context"]["span_id"]: span["name"] for span in spans}
    assert len({span["context"]["trace_id"] for span in spans}) == 1
    assert sorted(
        (span["name"], names.get(span["parent_id"], ""), span["attributes"].get("error.type", "")) for span in spans
    ) == [
        ("create Shipment", "process Order", ""),
        ("process DeliveryFailed", "create Shipment", ""),
        ("process Order", "send Order", ""),
        ("process Order", "send Order", "ConnectionError"),
        ("process Shipment", "create Shipment", "Reject"),
        ("request", "", ""),
        ("send Order", "request", ""),
        ("step price", "process Order", ""),
    ]
    assert {span["context"]["trace_state"] for span in spans} == {"['{key=ot, value=th:c}']"}
    for span in spans:
        is_consumer = span["kind"] == "SpanKind.CONSUMER"
        assert [link["context"]["span_id"] for link in span["links"]] == [span["parent_id"]] * is_consumer
    shipped = next(span for span in spans if span["name"] == "process Shipment")
    assert shipped["kind"] == "SpanKind.CONSUMER"
    assert (
        shipped["attributes"].items()
        >= {
            "messaging.system": "postbus",
            "messaging.operation.type": "process",
            "messaging.destination.name": "Shipment",
            "messaging.consumer.group.name": "Depot",
            "messaging.message.conversation_id": "job",
        }.items()
    )
    assert "confidential" not in json.dumps(spans)
    assert {span["attributes"].get("postbus.tenant") for span in spans if span["name"] != "request"} == {tenant}

    logs = lines(workers.log())
    for text in ("Pricing", "ConnectionError at", "finished message"):
        line = next(line for line in logs if text in line["message"])
        assert (line["task_id"], line["message_id"], line["agent"]) == ("job", "postbus.start:job", "Shop")
        assert line.get("tenant", "absent") == (tenant or "absent")
    assert [line["agent"] for line in logs if "confidential" in line["message"]] == ["Depot"]


@pytest.mark.parametrize(
    ("tenant", "end"), [(None, "agent='Job'"), ("a\x1b[2J\nb", r"agent='Job' tenant='a\x1b[2J\nb'")]
)
async def test_a_line_of_text_ends_with_its_tenant_as_text(dsn, caplog, tenant, end):
    async def work(ctx):
        logging.getLogger("shop").warning("Pricing")
        raise Reject("No.")

    caplog.handler.addFilter(log_ids)
    try:
        async with Bus(dsn, agents=[job(work)]) as bus:
            await bus.publish(Go(), tenant=tenant)
            await bus.run_until_idle()
    finally:
        caplog.handler.removeFilter(log_ids)
    own, failure = (record for record in caplog.records if record.agent)
    assert own.tenant == failure.tenant == tenant
    assert TextFormatter().format(own).endswith(end) and TextFormatter().format(failure).endswith(end)


async def test_a_programs_own_tenant_on_its_records_stays(dsn, caplog):
    async def work(ctx):
        raise Reject("No.")

    def with_tenant(*args, **keywords):
        record = plain(*args, **keywords)
        record.tenant = "own"
        return record

    plain = logging.getLogRecordFactory()
    logging.setLogRecordFactory(with_tenant)
    try:
        async with Bus(dsn, agents=[job(work)]) as bus:
            await bus.publish(Go(), tenant="a")
            await bus.run_until_idle()
    finally:
        logging.setLogRecordFactory(plain)
    assert [record.tenant for record in caplog.records if "now a dead letter" in record.message] == ["own"]
