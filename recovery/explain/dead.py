"""Explains dead letters, and steps of unknown outcome. Dead letters that failed alike make one finding.

A command is offered only if replay would admit it, and never with the consent to repeat an unsafe step.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import asyncpg

from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._engine.forked import WOULD_REPEAT
from postbus._engine.retrace.stops import STARTED_A_CHILD
from postbus.recovery._remedies import DIVERGED, MISFIT, quoted_options, replay_options
from postbus.recovery._results import Finding
from postbus.recovery._wording import UNDER_WAY, command, counted, excerpt, settle_commands
from postbus.recovery.explain.effects import stored_undos
from postbus.recovery.replay import admission, clean_ups, entries, fallbacks, order
from postbus.recovery.replay.advice import doubt_about
from postbus.recovery.replay.advice.forks import Forks, forks_of
from postbus.recovery.replay.trees import reopening
from postbus.recovery.replay.trees.standing import Standing

sql = Statements(__file__)

_BAD_PAYLOAD = "Reject: The payload"
_TO_GO_ON = "Then give its result, or have it run again:"
_FOR_THE_RECORD = "Then put that on record:"
OVERTAKEN = (
    "Newer messages have gone ahead in the same mailbox, or its state was imported since, and a replay may overwrite "
    "that."
)


@dataclass(frozen=True)
class DeadLetters:
    task_id: str | None  # if these are all of a task's
    rows: list[asyncpg.Record]
    timed_out: list[asyncpg.Record]  # what else a new deadline would run, in the task and its descendants
    stopping: list[asyncpg.Record]  # the handlers there that have yet to stop
    outlines: dict[int, entries.Outline]
    overtaken: set[int]
    doubles: set[int]  # their instances have the message already
    final: set[int]  # no replay of them reopens their task
    cut_short: dict[int, fallbacks.Fallback]
    forks: Forks | None
    undos: list[asyncpg.Record]  # that a cancel would publish
    goes_on: bool  # other work of the task may yet run

    @classmethod
    async def read(cls, connection: Connection, *, task_id: str | None = None, delivery_id: int | None = None) -> Self:
        """Those of a task, or one."""
        rows = await connection.fetch(sql.dead_letters, task_id, delivery_id)
        ids = [row["id"] for row in rows]
        tree = await Standing.reopening_with(connection, task_id) if task_id else []
        timed_out = await admission.withdrawn_by_time_outs(connection, tree)
        timed_out += await connection.fetch(sql.dead_in_tasks, tree[1:])
        all_ids = [*ids, *(row["id"] for row in timed_out)]
        outlines = await entries.outlines(connection, all_ids)
        owner = rows[0]["task_id"] if rows else task_id
        undos = await connection.fetch(sql.stored_undos, owner) if rows else []
        return cls(
            task_id,
            rows,
            timed_out,
            await reopening.still_running(connection, tree),
            outlines,
            await order.overtaken(connection, all_ids, tree),
            await _doubles(connection, ids),
            await _final(connection, ids),
            await fallbacks.cut_short(connection, rows, outlines),
            await forks_of(connection, owner),
            undos,
            bool(undos) and await connection.fetchval(sql.has_outstanding, owner),
        )

    def findings(self) -> list[Finding]:
        findings = []
        alike = defaultdict(list)
        for row in self.rows:
            advice = _FOR_THE_RECORD if row["id"] in self.final else _TO_GO_ON
            findings += [_unknown(row, step, _settling(row, step), advice) for step in row["unknown"]]
            if _needs_more_than_settling(row):
                standing = row["id"] in self.overtaken, row["id"] in self.doubles, row["runs_alone"], row["stopping"]
                alike[row["agent"], row["type"], row["error"], *standing].append(row)
        # A caller that failed with its callee comes after the callee.
        groups = sorted(alike.values(), key=lambda rows: rows[0]["error"].startswith("AskFailed"))
        return findings + [self._finding(rows) for rows in groups]

    @cached_property
    def barring_all(self) -> list[asyncpg.Record]:
        return self._barring([*self.rows, *self.timed_out])

    @cached_property
    def cleaned_up(self) -> str | None:
        """What is to be said of the first handler that a halt has made clean up."""
        return next(filter(None, map(clean_ups.after_a_halt, self.outlines.values())), None)

    def _barring(self, rows: list[asyncpg.Record], from_step: str | None = None) -> list[asyncpg.Record]:
        return [step for row in rows for step in self.outlines[row["id"]].for_replay(from_step).barring]

    def _finding(self, rows: list[asyncpg.Record]) -> Finding:
        row = rows[0]
        after = f" after {counted(row['attempts'], 'attempt')}" if row["attempts"] else ""
        others = f", and on {len(rows) - 1:,} more alike" if len(rows) > 1 else ""
        failed = "failed to clean up after" if row["stopping"] else "failed on"
        if fallback := self.cut_short.get(row["id"]):
            failed, after = "was stopped in a fallback for", ""
        lines = [f"{row['agent']} {failed} {row['type']} {row['message_id']!r}{after}{others}:", excerpt(row["error"])]
        lines += self._refused_advice(row)
        if row["held"]:
            lines.append(f"The dead letter holds the mailbox {row['key']!r}.")
        give_up = command("discard", message=row["message_id"], agent=row["agent"])
        if len(rows) > 1:  # only a preview, since the text may be part of other errors too
            give_up = command("discard", row["task_id"], agent=row["agent"], error=row["error"][:200], dry_run=True)
        if cancels := self._calls_for_a_cancel(rows):
            give_up = command("cancel", row["task_id"])
        fixes: list[str] = []
        last: list[str] = []
        if row["id"] in self.doubles:
            advice = "That instance has the message already, so discard this one:"
        elif fallback and fallback.taken_back:
            lines.append(fallback.warning())
            advice = "Otherwise discard it:"
        elif fallback:
            advice = "Discard it. Only if that block gives something back, replay to run the rest of it:"
            last = list(self._replays(rows, [{}], lines))
        elif self.forks and not row["runs_alone"]:
            advice, fixes = f"{self.forks.warning()} Look at that, or give this up:", [self.forks.explain]
        elif row["id"] in self.final and row["reopens_with"]:
            advice = (
                f"It runs again only if a new deadline reopens its ancestor {row['reopens_with']!r}. To give it up:"
            )
        elif row["id"] in self.final:
            advice = "Its task has ended, and no replay of this reopens it. To give it up:"
        elif row["error"].startswith(f"Reject: {WOULD_REPEAT}"):
            advice = "A replay would stop there again. To give it up:"
        elif not row["stopping"] and (cleaned := clean_ups.after_a_halt(self.outlines[row["id"]])):
            advice = f"{cleaned}\nOr give it up:"
        else:
            advice, wanted = _remedies(row, "cancel the task" if cancels else "discard it")
            fixes = list(self._replays(rows, wanted, lines))
            if row["error"].startswith(DIVERGED) and STARTED_A_CHILD in row["error"]:
                lines.append(f"To start the children anew, cancel this task and run: {command('fork', row['task_id'])}")
            corrections = [_settling(row, step)[0] for step in row["correctable"]]
            if row["error"].startswith(MISFIT) and corrections:
                advice, fixes = "The step is unsafe to repeat. Give it a result that fits:", corrections[::-1] + fixes
            elif corrections:
                lines.append("If a result that someone settled is at fault, settle that step again.")
                fixes += corrections
            elif not fixes:
                advice = "To give it up:"
        if cancels:
            lines.append(stored_undos(self.undos))
        kind = "diverged" if row["error"].startswith(DIVERGED) else "dead_letter"
        return Finding(kind=kind, text="\n".join([*dict.fromkeys(lines), advice]), commands=(*fixes, give_up, *last))

    def _calls_for_a_cancel(self, rows: list[asyncpg.Record]) -> bool:
        """A discard would leave undos stored for good. It does not where the handlers that stored them may go on."""
        ids = {row["id"] for row in rows} - self.doubles
        return bool(ids) and any(undo["delivery_id"] in ids or not self.goes_on for undo in self.undos)

    def _refused_advice(self, row: asyncpg.Record) -> Iterator[str]:
        """An error is written as the handler stops, and knows nothing of what a replay must check."""
        outline = self.outlines[row["id"]]
        for options in quoted_options(row["error"]):
            step = options.get("from_step")
            if row["id"] in self.final:
                why = "its task has ended"
            elif step and not outline.has(step):
                why = "that step is not stored"
            elif self._barring([row], step):
                why = "it would run a step again that is unsafe to repeat"
            elif not row["stopping"] and doubt_about(outline, options, row["error"]):
                why = "the handler has cleaned up"
            else:
                continue
            option = f"--from-step {step!r}" if step else "--keep-steps"
            yield f"The replay with {option} that the error advises is refused, as {why}."

    def _replays(self, rows: list[asyncpg.Record], wanted: list[dict[str, Any]], lines: list[str]) -> Iterator[str]:
        """The commands with the wanted options that would be admitted. It adds to `lines` what is in the way."""
        row, task_id = rows[0], rows[0]["task_id"]
        is_late = row["is_late"] and not row["runs_alone"]
        is_whole = is_late and row["has_timed_out"]  # such a task reopens whole or not at all
        if is_whole and (self.stopping or self.cleaned_up):  # the finding of the time-out says so
            return
        if is_overtaken := bool(self.overtaken) if is_whole else row["id"] in self.overtaken:
            lines.append(OVERTAKEN)
        for options in wanted:
            if _keeps_its_step(self.outlines[row["id"]], options):
                continue
            step = options.get("from_step")
            barring = self._barring([*rows, *self.timed_out] if is_whole and step else rows, step)
            if barring := barring or (self.barring_all if is_whole else []):
                if not (row["error"].startswith(MISFIT) and row["correctable"]):
                    lines.append(f"To run it afresh, {admission.repeat_warning(barring)}")
                continue
            doubts = (doubt_about(self.outlines[each["id"]], options, each["error"]) for each in rows)
            if not row["stopping"] and (doubt := next(filter(None, doubts), None)):
                lines.append(doubt.warning())
                continue
            # What runs in an ended task is replayed one by one, which reopens nothing.
            is_general = self.task_id and not row["runs_alone"] and "payload" not in options
            if is_general and not (options or is_overtaken):
                tasks, which = [task_id], {}
            elif is_general and len(rows) > 1:
                tasks, which = [task_id], {"agent": row["agent"], "error": row["error"][:1000]}
            else:
                tasks, which = [], {"message": row["message_id"], "agent": row["agent"]}
            needed = {"deadline": "1h" if is_late else None, "out_of_order": is_overtaken}
            yield command("replay", *tasks, **which, **options, **needed)


def _remedies(row: asyncpg.Record, give_up: str = "discard it") -> tuple[str, list[dict[str, Any]]]:
    """The advice, and the options of each replay that it means."""
    if row["error"].startswith(_BAD_PAYLOAD):
        return f"Correct the payload, or mend the message's class and replay, or {give_up}:", [{"payload": "JSON"}, {}]
    if options := replay_options(row["error"]):
        advice = f"Mend the code and replay, or replay as the error says, or {give_up}:"
        return advice, options if {} in options else [*options, {}]
    if row["stored_failure"]:
        advice = (
            f"That time-out is stored. Wait afresh, or {give_up}:"
            if row["is_time_out"]
            else f"That error is stored, so a plain replay meets it again. Run the step afresh, or {give_up}:"
        )
        return advice, [{"from_step": row["stored_failure"]}]
    return f"Mend the cause and replay, or {give_up}:", [{}]


async def _doubles(connection: Connection, ids: list[int]) -> set[int]:
    return {row["id"] for row in (await admission.addresses(connection, ids))[1]} if ids else set()


async def _final(connection: Connection, ids: list[int]) -> set[int]:
    return {id for (id,) in await connection.fetch(sql.beyond_replay, ids)} if ids else set()


def _needs_more_than_settling(row: asyncpg.Record) -> bool:
    return not row["unknown"] or row["error"].startswith(DIVERGED)


async def replays_for(connection: Connection, ids: list[int]) -> dict[int, tuple[str, list[dict[str, Any]]]]:
    """Each dead letter's error, and the options of the replays that explain advises for it, the likeliest first."""
    in_vain = await _doubles(connection, ids) | await _final(connection, ids)
    outlines, found = await entries.outlines(connection, ids), {}
    for row in await connection.fetch(sql.causes_of_dead_letters, ids):
        wanted = _remedies(row)[1] if _needs_more_than_settling(row) and row["id"] not in in_vain else []
        # The dialog of a replay that a clean-up stands in the way of says so, and asks for the consent.
        found[row["id"]] = row["error"], [each for each in wanted if not _keeps_its_step(outlines[row["id"]], each)]
    return found


def _keeps_its_step(outline: entries.Outline, options: dict[str, Any]) -> bool:
    """No replay drops a flush that started a child."""
    step = outline.rows.get(options.get("from_step"))
    return bool(step and step["starts_child"])


async def unknown_in_withdrawn(connection: Connection, task: asyncpg.Record) -> list[Finding]:
    """A cancellation, a time-out or a discard may cut a step short, and leave no dead letter."""
    return [
        _unknown(
            row,
            row["name"],
            _settling_step(row),
            _TO_GO_ON if row["reason"] == "timed_out" and not task["is_final"] else _FOR_THE_RECORD,
        )
        for row in await connection.fetch(sql.unknown_in_withdrawn, task["task_id"])
    ]


async def settled_as_not_done(connection: Connection, task_id: str) -> list[Finding]:
    return [
        Finding(
            kind="not_done",
            text=f"{row['agent']} began step {row['name']!r} for message {row['message_id']!r}, and {row['actor']} "
            f"settled it as not done. It runs again if the delivery does.\n{UNDER_WAY}\n"
            "If it took effect after all, give its result before it begins again:",
            commands=_settling_step(row)[:1],
        )
        for row in await connection.fetch(sql.steps_not_done, task_id)
    ]


def _unknown(row: asyncpg.Record, step: str, commands: tuple[str, str], advice: str) -> Finding:
    return Finding(
        kind="outcome_unknown",
        text=f"{row['agent']} began step {step!r} for message {row['message_id']!r}, and stored no result. The step is "
        f"unsafe to repeat, so it has not run again.\n{UNDER_WAY}\nFind out whether it took effect. {advice}",
        commands=commands,
    )


def _settling(letter: asyncpg.Record, step: str) -> tuple[str, str]:
    return settle_commands(letter["message_id"], step, letter["agent"], letter["key"], dict(letter["step_refs"])[step])


def _settling_step(step: asyncpg.Record) -> tuple[str, str]:
    return settle_commands(step["message_id"], step["name"], step["agent"], step["key"], step["ref"])
