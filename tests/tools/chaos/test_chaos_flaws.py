"""`postbus chaos` on engines that are broken on purpose: it fails, and names the promise."""

import json
from pathlib import Path

import pytest

from postbus._tools.chaos import drills, trial
from postbus._tools.chaos.checker import check
from postbus._tools.chaos.faults import Faults
from postbus._tools.chaos.workload import errands, notes, orders, pages, polls, routines, takeovers, trees
from postbus._tools.chaos.workload.halts import until_ended
from tests.support import drop_database
from tests.support.cli import Cli
from tests.support.flaws import rewritten
from tests.tools.chaos.trials import BRIEFLY, after_setup, database_of, drilled, exists, processes_of

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]


@pytest.fixture
def failed_trial(dsn, sql, scratch, monkeypatch):
    """Runs a trial on a flawed engine, with no random fault and only these subjects' drills. Returns its report."""

    async def rest(_):
        pass

    async def run(flaw, *subjects, kills=0):
        after_setup(monkeypatch, flaw)
        monkeypatch.setattr(Faults, "unscheduled", property(lambda faults: [rest]))
        monkeypatch.setattr(drills, "SUBJECTS", [module.SUBJECT for module in subjects])
        result = await Cli(dsn).run("chaos", *BRIEFLY, "--kills", kills, "--json")

        report = json.loads(result.out)
        try:
            assert (result.status, report["passed"]) == (1, False)
            assert await exists(sql, report["kept"]["database"])
            assert list(Path(report["kept"]["folder"], "journals").iterdir())
            assert processes_of(scratch) == []
        finally:
            await drop_database(database_of(scratch))
        return report

    return run


def broken(report):
    """The sentences found against each promise that has any."""
    return {
        name: " ".join(example["sentence"] for example in promise["examples"])
        for name, promise in report["promises"].items()
        if promise["status"] == "broken"
    }


def never_inserted(table, condition):
    return f"""CREATE FUNCTION chaos.skip() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN RETURN CASE WHEN {condition} THEN NULL ELSE NEW END; END $$;
    CREATE TRIGGER skip BEFORE INSERT ON postbus.{table} FOR EACH ROW EXECUTE FUNCTION chaos.skip();"""


NO_PLAIN_INBOX_ROW = never_inserted("inbox", "NEW.ordinal IS NULL AND NEW.task_id IS NULL")
# The start of a step is not stored, whichever column holds that status.
NO_ONCE_MARKER = never_inserted("_steps", "'started' IN (SELECT value FROM jsonb_each_text(to_jsonb(NEW)))")
NO_SIGNALS = never_inserted("_signals", "true")
# A cancel still stops the deliveries, but a commit that comes before that is accepted. The random work is spared, in
# which this would break other promises by chance.
COMMITS_AFTER_CANCEL = rewritten(
    "_halted", "task_id = p_task_id", "task_id = p_task_id AND NOT starts_with(task_id, 'drill')"
)
# A claim leaves a large state out, and does not say so.
LARGE_STATE_FORGOTTEN = rewritten("_as_claimed", "octet_length(state) > 4096", "false")
NO_TOKEN_CHECK = rewritten("_finish", "g.token = p.token", "g.id = p.id")
NO_TOKEN_CHECK_IN_SHORT_PATH = rewritten("_finish_one", "AND token = one.token", "")
# A step's error is never stored.
NO_STORED_ERRORS = never_inserted("_steps", "NEW.raised IS NOT NULL")
# The loser of the drill's race is stored as if it had come first.
NO_STORED_ORDER = """CREATE FUNCTION chaos.reverse() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN NEW.seen := CASE NEW.name WHEN 'slow' THEN 1 ELSE NEW.seen + 1 END; RETURN NEW; END $$;
    CREATE TRIGGER reverse BEFORE INSERT ON postbus._steps FOR EACH ROW EXECUTE FUNCTION chaos.reverse();"""


@pytest.mark.parametrize(
    ("flaw", "subject", "promise", "words"),
    [
        pytest.param(NO_PLAIN_INBOX_ROW, notes, "effects", "whose handler ran: 0 stored", id="inbox row"),
        pytest.param(NO_ONCE_MARKER, takeovers, "once", "unsafe to repeat, and ran 2 times", id="once marker"),
        pytest.param(COMMITS_AFTER_CANCEL, errands, "cancels", "had been cancelled", id="cancel"),
        pytest.param(LARGE_STATE_FORGOTTEN, pages, "values", "The state of Archive", id="large state"),
        pytest.param(NO_TOKEN_CHECK, takeovers, "fencing", "had lost the delivery", id="token"),
        pytest.param(NO_TOKEN_CHECK_IN_SHORT_PATH, takeovers, "fencing", "had lost the delivery", id="short token"),
    ],
)
async def test_a_drill_shows_a_flaw_and_only_its_promise_is_named(flaw, subject, promise, words, failed_trial):
    report = await failed_trial(flaw, subject)

    assert list(broken(report)) == [promise], report
    assert words in broken(report)[promise]
    assert ("fencing" in report["not_exercised"]) == (subject is not takeovers)


@pytest.mark.parametrize("flaw", [NO_STORED_ERRORS, NO_STORED_ORDER], ids=["errors", "order"])
async def test_a_handler_that_does_not_retrace_is_named(flaw, failed_trial):
    report = await failed_trial(flaw, routines)

    assert "retracing" in broken(report), report
    assert report["diverged"]


async def test_lost_signals_are_named_beside_the_job_that_they_strand(failed_trial, monkeypatch):
    run_drills = drills.run

    async def then_lose_patience(*arguments):
        given_up = await run_drills(*arguments)
        monkeypatch.setattr(trial, "_STALL_TIMEOUT", 2)
        return given_up

    monkeypatch.setattr(drills, "run", then_lose_patience)
    report = await failed_trial(NO_SIGNALS, polls)

    assert set(broken(report)) == {"signals", "endings"}, report
    assert "was sent the signals" in broken(report)["signals"]


# The messages of a worker that has lost its delivery are stored all the same.
NO_FENCING = rewritten(
    "_commit_and_claim",
    "IF cardinality(p_finished) = 1 AND",
    """PERFORM postbus._relay_batch(array(SELECT unnest(messages) FROM unnest(p_finished) p WHERE NOT EXISTS (
        SELECT FROM postbus._deliveries g WHERE g.id = p.id AND g.token = p.token)), true);
    IF cardinality(p_finished) = 1 AND""",
)
# A mailbox takes its newest message first.
NO_ORDER = rewritten("_mailbox_head", "NULLS FIRST, place", "NULLS FIRST, place DESC")
# A handler's messages go out in a later exchange of its worker, and so not at all if that dies first.
NO_ATOMICITY = (
    "CREATE TABLE chaos.unsent (worker text, at timestamptz, messages postbus._outgoing[]);"
    + rewritten(
        "_finish",
        "fresh := fresh || postbus._relay_batch(v_messages, false);",
        "INSERT INTO chaos.unsent SELECT worker, v_now, v_messages FROM postbus.inbox WHERE delivery_id = accepted[1];",
    )
    + rewritten("_commit_and_claim", "IF cardinality(p_finished) = 1 THEN", "v_is_hop := false; IF false THEN")
    + rewritten(
        "_commit_and_claim",
        "IF p_want > 0 THEN",
        """DECLARE v record; BEGIN
        FOR v IN DELETE FROM chaos.unsent WHERE worker = p_worker AND at < now() - interval '0.2s' RETURNING *
        LOOP PERFORM postbus._relay_batch(v.messages, true); END LOOP; END;
        IF p_want > 0 THEN""",
    )
)
# A later run finds no stored steps.
NO_MEMORY = rewritten("_as_claimed", "d.runs,", "CASE d.agent WHEN 'Maker' THEN 1 ELSE d.runs END,")


@pytest.mark.parametrize(
    ("flaw", "fault", "harm", "promise", "caught_as"),
    [
        pytest.param(
            NO_FENCING,
            Faults.freeze_past_takeover,
            """SELECT FROM postbus.messages WHERE type = 'Counted'
            GROUP BY caused_by HAVING count(DISTINCT payload -> 'pid') > 1""",
            "fencing",
            ("overlapping", "duplicated"),
            id="fencing",
        ),
        pytest.param(
            NO_ORDER,
            Faults.delay,
            """SELECT FROM postbus.outbox a JOIN postbus.outbox b USING (key, type, published_at),
                postbus.inbox x, postbus.inbox y
            WHERE type = 'Add' AND (x.message_id, y.message_id) = (a.message_id, b.message_id)
                AND split_part(a.payload::json ->> 'label', '.', 1) = split_part(b.payload::json ->> 'label', '.', 1)
                AND a.position < b.position AND x.position > y.position""",
            "order",
            ("out_of_order",),
            id="ordering",
        ),
        pytest.param(
            NO_ATOMICITY,
            Faults.kill_worker,
            "SELECT FROM chaos.unsent WHERE worker NOT IN (SELECT name FROM postbus._workers)",
            "effects",
            ("lost",),
            id="atomicity",
        ),
        pytest.param(
            NO_MEMORY,
            Faults.kill_worker,
            "SELECT FROM postbus.handled WHERE agent = 'Maker' AND attempts > 1",
            "steps",
            ("steps_rerun",),
            id="steps",
        ),
    ],
)
async def test_the_random_work_shows_a_flaw(flaw, fault, harm, promise, caught_as, failed_trial, monkeypatch):
    async def until_harmed(faults, chance):
        """A short trial may miss a flaw by luck, so this one lasts until the flaw has had an effect."""
        await fault(faults, chance)
        while not await faults._db.value(f"SELECT EXISTS ({harm})"):
            await fault(faults, chance)

    monkeypatch.setattr(Faults, "kill_worker", until_harmed)
    report = await failed_trial(flaw, kills=1)

    assert promise in broken(report), report
    assert all(report[check] and report["examples"][check] for check in caught_as), report


ENDINGS_NOT_COUNTED = rewritten("_count_endings", "IF cardinality(p_task_ids) = 0 THEN", "IF true THEN")
WRONG_RESULT = rewritten("_resolve_join", "e.status, t.result", """e.status, '"other"'""")
JOIN_DOES_NOT_WAIT = rewritten("_open_join", "(p_members::json ->> 'at_least')::integer", "0")
ANCESTORS_NOT_CHARGED = rewritten("_charge", "t.ancestors || t.task_id", "ARRAY[t.task_id]")
SPENDING_DOUBLED = rewritten("_store_charges", "c.tokens,", "2 * c.tokens,")
CHILDREN_NOT_HALTED = rewritten("_halt_batch", "c.parent_id = t.task_id AND c.halt IS NULL", "false")
ENDING_NEVER_OVER = rewritten("_go_on_ending", "WHEN ending <> 'undoing'", "WHEN parent_id IS NULL")
NO_EVENT = rewritten("_go_on_ending", "WHERE outcome = 'cancelled'", "WHERE false")
EVENT_WITH_EACH_UNDO = rewritten("_go_on_ending", "ending || '' = 'stopping'", "true")
UNDO_NOT_STORED = never_inserted("_undos", "NEW.name = 'charge'")
UNDO_STORED_TWICE = rewritten(
    "_store_undos",
    "VALUES (",
    "VALUES (w.task_id, w.delivery_id, w.name || ' again', to_json(w.message)), (",
)
FIRST_UNDONE_FIRST = rewritten("_go_on_undoing", "ORDER BY id DESC", "ORDER BY id")
PARENT_UNDONE_FIRST = rewritten("_go_on_ending", "c.parent_id = t.task_id", "c.task_id = t.parent_id") + rewritten(
    "_go_on_ending",
    "SELECT DISTINCT parent_id FROM ended WHERE parent_id IS NOT NULL",
    "SELECT c.task_id FROM postbus._tasks c WHERE c.parent_id = ANY (p_task_ids)",
)
COMPLETED_IS_UNDONE = rewritten("_set_outcome", "IF p_outcome = 'failed'", "IF true") + rewritten(
    "_would_undo", "t.outcome IS DISTINCT FROM 'completed'", "true"
)
HANDLERS_NOT_STOPPED = rewritten("_is_halted", "t.halt IS NOT NULL", "false") + rewritten(
    "_store_undos", "t.halt IS NOT NULL OR t.outcome = 'failed'", "false"
)
SUSPENDED_IS_WITHDRAWN = rewritten("_stop_deliveries", "OR runs > 0", "OR false")


async def end_before_the_child(drill):
    with drill.gate() as gate:
        parent = trees.Limb(label="parent", children=(trees.Limb(label="child", gate=gate.path),))
        await until_ended(drill, await drill.client.start("parent", parent, to=trees.Grower))


OF_TREES = {
    "finally": (SUSPENDED_IS_WITHDRAWN, orders._cancel_a_suspended_order, "cleanup", ["never gave its machine back"]),
    "asleep": (ENDINGS_NOT_COUNTED, trees._wake_a_suspended_parent, "joins", ["is asleep"]),
    "result": (WRONG_RESULT, trees._wake_a_suspended_parent, "joins", ["gave ('completed', 'other')"]),
    "early": (JOIN_DOES_NOT_WAIT, end_before_the_child, "joins", ["returned early"]),
    "ancestors": (ANCESTORS_NOT_CHARGED, trees._spend_a_budget, "spending", ["Tokens of", "Cost", "was spent"]),
    "doubled": (SPENDING_DOUBLED, trees._spend_a_budget, "spending", ["itself: 20 stored"]),
    "children": (CHILDREN_NOT_HALTED, trees._cancel_three_generations, "halts", ["was not stopped", "committed"]),
    "ending": (ENDING_NEVER_OVER, trees._cancel_three_generations, "halts", ["is still undoing"]),
    "no event": (NO_EVENT, trees._cancel_three_generations, "notices", ["0 stored, 1 owed"]),
    "events": (EVENT_WITH_EACH_UNDO, orders._cancel_before_shipping, "notices", ["TaskCancelled messages"]),
    "no undo": (UNDO_NOT_STORED, orders._cancel_before_shipping, "undo", ["(cancelled): 0 stored"]),
    "two undos": (UNDO_STORED_TWICE, orders._cancel_before_shipping, "undo", ["(cancelled): 2 stored", "was told"]),
    "first first": (FIRST_UNDONE_FIRST, orders._cancel_before_shipping, "undo", ["reserve before that of charge"]),
    "parent first": (PARENT_UNDONE_FIRST, orders._cancel_before_shipping, "undo", ["before its descendants"]),
    "completed": (COMPLETED_IS_UNDONE, orders._fail_time_out_and_complete, "undo", ["(completed): 1 stored"]),
    "ships": (HANDLERS_NOT_STOPPED, orders._cancel_before_shipping, "undo", ["Step ship of task drill-0 began after"]),
}


@pytest.mark.parametrize(("flaw", "drill", "promise", "all_words"), OF_TREES.values(), ids=OF_TREES)
async def test_a_drill_shows_a_flaw_of_trees_or_undo(flaw, drill, promise, all_words, dsn, sql, tmp_path):
    """With no random work, which such flaws would strand or spoil by chance."""
    journals = await drilled(dsn, sql, tmp_path, drill, flaw=flaw)

    verdict = await check(sql.connection, journals)
    found = " ".join(finding.sentence for finding in verdict.results[promise].findings)
    assert [words for words in all_words if words not in found] == [], verdict.findings
