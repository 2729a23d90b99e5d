"""The drills of trees and orders exercise their promises, and the checker names what no planted flaw brings about."""

import json

import pytest

from postbus._tools.chaos.checker import check
from postbus._tools.chaos.workload import orders, trees
from tests.tools.chaos.trials import drilled

PROMISES = ("joins", "spending", "halts", "notices", "cleanup", "undo")


@pytest.mark.slow
@pytest.mark.timeout(200)
async def test_the_drills_exercise_each_promise_and_damage_to_their_history_is_named(dsn, sql, tmp_path):
    journals = await drilled(dsn, sql, tmp_path, trees.SUBJECT.drill, orders.SUBJECT.drill)
    sound = await check(sql.connection, journals)
    assert not any(sound.findings.values()), sound.findings
    assert [name for name in PROMISES if sound.results[name].status != "held"] == []

    lines = [json.loads(line) for line in (journals / "all.jsonl").read_text().splitlines()]
    order = next(line["task_id"] for line in lines if line["event"] == "acted" and line["step"] == "ship")
    gave_back = next(line for line in lines if line["event"] == "gave back" and line["task_id"] == order)
    joined = next(line for line in lines if line["event"] == "joined" and line["results"] and line["failures"])
    parent, undo = joined["task_id"], "(SELECT min(message_id) FROM postbus.outbox WHERE type = 'TakeBack')"
    for promise, words, damage in [
        ("joins", "different outcomes", joined | {"at": joined["at"] + 1, "failures": {}}),
        ("joins", "its children are", f"UPDATE postbus._tasks SET parent_id = NULL WHERE task_id = '{parent}.0'"),
        ("joins", "gave ('failed'", f"UPDATE postbus._tasks SET outcome = 'cancelled' WHERE task_id = '{parent}.1'"),
        ("spending", "itself: 0 stored", "DELETE FROM postbus._usage"),
        ("halts", "was said to be stopped", {"event": "cancelled child", "at": 0, "task_id": parent}),
        ("halts", "is stalled", f"UPDATE postbus._tasks SET outcome = NULL WHERE task_id = '{parent}'"),
        ("notices", "TaskTimedOut messages", "DELETE FROM postbus.outbox WHERE type = 'TaskTimedOut'"),
        ("notices", "The delivery of TaskCancelled", "DELETE FROM postbus.inbox WHERE agent = 'Watcher'"),
        ("cleanup", "other than the one", gave_back | {"machine": "other"}),
        ("cleanup", "went on to a step", gave_back | {"at": 0}),
        ("undo", "was withdrawn", f"UPDATE postbus._withdrawn SET message_id = {undo}, key = message_id"),
        ("effects", "SQL rows of TakeBack", "DELETE FROM chaos.receipts"),
        ("effects", f"Child {parent}.0", f"DELETE FROM postbus.outbox WHERE task_id = '{parent}.0'"),
    ]:
        is_line = isinstance(damage, dict)
        (journals / "other.jsonl").write_text(json.dumps(damage) + "\n" if is_line else "")
        await (spoiling := sql.connection.transaction(isolation="repeatable_read")).start()
        await sql.execute("SELECT" if is_line else damage)
        findings = (await check(sql.connection, journals)).results[promise].findings
        await spoiling.rollback()
        assert any(words in found.sentence for found in findings), (damage, findings)
