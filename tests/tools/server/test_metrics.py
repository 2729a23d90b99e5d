"""The metrics tell the truth, outlast a prune, and are the ones that the alert rules and the docs name."""

import re

import yaml
from prometheus_client.parser import text_string_to_metric_families

from postbus import Bus
from tests.apps.archive import AGENTS, Case, Entry, Stray
from tests.support import ROOT, running
from tests.support.cli import cli_fixture  # noqa: F401
from tests.support.serving import api_fixture  # noqa: F401


async def scraped(api):
    response = await api.get("/metrics")
    assert response.headers["content-type"].startswith("text/plain; version=")
    samples = (sample for family in text_string_to_metric_families(response.text) for sample in family.samples)
    return {" ".join([sample.name, *sample.labels.values()]): sample.value for sample in samples}


async def test_the_numbers_follow_the_bus_and_counters_outlast_a_prune(dsn, sql, api, cli):
    assert {name for name, value in (await scraped(api)).items() if value} == {"postbus_storage_bytes"}
    async with Bus(dsn, agents=AGENTS) as bus:
        for script in ("stumble", "lose", "die", "wait"):
            await bus.start(Case(script=script))
        await bus.publish(Stray())
        await bus.run_until_idle()
        await bus.publish_many([Entry(), Entry()])
        await sql.skip(600)
        before = await scraped(api)
    expected = {
        "postbus_messages_published_total": await sql.count("messages"),
        "postbus_deliveries_handled_total": await sql.count("handled"),
        "postbus_attempts_failed_total": 3,
        "postbus_tasks_ended_total completed": 1,
        "postbus_tasks_ended_total failed": 1,
        "postbus_open_tasks failed": 1,
        "postbus_open_tasks waiting": 1,
        "postbus_unrouted_messages": 1,
        "postbus_dead_letters Lawyer": 1,
        "postbus_pending_deliveries Lawyer": 1,
        "postbus_backlog_deliveries Lawyer": 0,
        "postbus_backlog_deliveries Folder": 2,
        "postbus_oldest_wait_seconds Lawyer": 0,
        "postbus_agent_workers Folder": 0,
    }
    assert {name: before[name] for name in expected} == expected
    assert before["postbus_oldest_wait_seconds Folder"] >= 600

    assert (await cli.json("prune", "--older-than", "1s", "--dead-letters"))["tasks"] == 3
    async with running(Bus(dsn, agents=AGENTS[:1])):
        await sql.until_count("workers", 1)
        after = await scraped(api)
    assert all(after[name] == value for name, value in before.items() if "_total" in name)
    assert (after["postbus_workers"], after["postbus_agent_workers Lawyer"]) == (1, 1)


async def test_labels_are_bounded_and_the_rules_and_docs_name_real_metrics(sql, api):
    await sql.execute(
        "INSERT INTO postbus._agents (name, types, holds_on_dead_letter) "
        """SELECT E'a "\\n' || n, '{}', false FROM generate_series(1, 500) n"""
    )
    series = await scraped(api)
    assert sum(name.startswith("postbus_dead_letters ") for name in series) == 201

    names = {name.split(" ")[0] for name in series}
    assert set(re.findall(r"`(postbus_\w+)", (ROOT / "docs/monitoring.md").read_text())) == names
    (group,) = yaml.safe_load((ROOT / "examples/alerts.yml").read_text())["groups"]
    used = re.findall(r'(postbus_\w+)(?:\{\w+="(\w+)"\})?', " ".join(rule["expr"] for rule in group["rules"]))
    assert len(used) > 5
    for name, label in used:
        assert f"{name} {label}" in series if label else name in names
