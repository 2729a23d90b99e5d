"""Decides which of the selected deliveries a replay runs, and which need an option that it was not given."""

from collections.abc import Sequence

import asyncpg

from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._model.errors import InvalidInput
from postbus.recovery._wording import command, counted, quoted
from postbus.recovery.replay import clean_ups, entries, fallbacks, order
from postbus.recovery.replay.options import Options
from postbus.recovery.replay.selection import Selection
from postbus.recovery.replay.trees import reopening
from postbus.recovery.replay.trees.standing import Standing, runs_after_halt

sql = Statements(__file__)

_NAMED = 5


class Admission:
    """It only reads. A timed-out task reopens whole or not at all, with the descendants that its deadline halted."""

    def __init__(self, selection: Selection, options: Options, standing: Standing, named: list[str]) -> None:
        self._selection = selection
        self._options = options
        self._standing = standing
        self._named = named
        self.rows: list[asyncpg.Record] = []  # dead letters, and what the time-outs of `reopening` withdrew
        self.plans: dict[int, entries.Plan] = {}
        self.reopening: dict[str, str] = {}  # each with the task that it reopens with
        self.needs: dict[str, list[str]] = {}  # by the option that is lacking: what is left, and why
        self.refusals: dict[str, None] = {}  # what no option would overcome
        self.barring: list[asyncpg.Record] = []
        self.clean_ups: list[asyncpg.Record] = []
        self.fallback_steps: list[str] = []  # from which a fallback goes on only if `repeat` names them
        self.overtaken: list[asyncpg.Record] = []  # whether they run or not
        self.notes: list[str] = []

    async def decide(self, connection: Connection, dead: Sequence[asyncpg.Record]) -> None:
        self._check_tasks(dead)
        if self.reopening:
            self.rows += await withdrawn_by_time_outs(connection, list(self.reopening))
            await self._check_handlers(connection)
            self._check_preview()
        await self._check_steps(connection)
        await self._check_order(connection)
        self.plans = {row["id"]: self.plans[row["id"]] for row in self.rows}
        self.notes += self._reasons()

    def refuse_if_thwarted(self) -> None:
        """Whoever names a task or a message gets an error, where a bulk replay goes on with the rest."""
        lacks_deadline = "deadline" in self.needs and not any(map(self.stays_halted, self.rows))
        if not self._selection.is_bulk and (lacks_deadline or (self._reasons() and not (self.rows or self.reopening))):
            raise InvalidInput("\n".join(self._reasons()))

    def is_corrected(self, row: asyncpg.Record) -> bool:
        is_named = row["message_id"] == self._selection.message_id and self._selection.agent in (None, row["agent"])
        return self._options.payload is not None and is_named

    def keeps_steps(self, row: asyncpg.Record) -> bool:
        """A handler comes to its clean-up only by way of its stored steps, whatever its payload."""
        return self._options.keep_steps or (row["stopping"] and self.is_corrected(row) and self.stays_halted(row))

    def stays_halted(self, row: asyncpg.Record) -> bool:
        return row["task_id"] not in self.reopening and runs_after_halt(row, self._standing.tasks.get(row["task_id"]))

    def takes_deadline(self, task: asyncpg.Record) -> bool:
        """A descendant, or a task in a bulk replay, gets no deadline unless it is past its own."""
        is_named = task["task_id"] in self._named and not self._selection.is_bulk
        return self._standing.is_past_deadline(task) or is_named

    def _reasons(self) -> list[str]:
        return [*self.refusals, *(text for texts in self.needs.values() for text in texts)]

    def _check_tasks(self, dead: Sequence[asyncpg.Record]) -> None:
        standing = self._standing
        lines = sorted(filter(None, map(standing.line, self._named)), key=len)
        timed_out = [line for line in lines if line[-1]["halt"] == "timed_out"]
        if self._options.deadline is not None:
            for line in timed_out:
                if line[-1]["task_id"] not in self.reopening and self._may_go_on(line, reopens=True):
                    first = next(
                        filter(None, (self.reopening.get(each["task_id"]) for each in line)), line[-1]["task_id"]
                    )
                    self.reopening |= {each["task_id"]: first for each in standing.reached_by(line[-1])}
        verdicts: dict[str | None, bool] = {}
        for row in dead:
            task_id = row["task_id"]
            if not self.stays_halted(row) and task_id not in verdicts:
                verdicts[task_id] = self._may_go_on(standing.line(task_id))
            if self.stays_halted(row) or verdicts[task_id]:
                self.rows.append(row)
        if not (self.rows or self.reopening):
            for line in lines:
                if line[-1]["halt"] in ("timed_out", "failed") or standing.why_undone(line[-1]):
                    self._may_go_on(line)

    def _may_go_on(self, line: list[asyncpg.Record], *, reopens: bool = False) -> bool:
        """Whether the last of these tasks may run more than its ending. If not, it keeps the reason."""
        standing = self._standing
        for task in line:
            task_id, is_own = task["task_id"], task is line[-1]
            if task_id in self.reopening and (is_own or task["outcome"] != "failed"):
                continue
            if undone := standing.why_undone(task):
                self.refusals[undone] = None
            elif task["halt"] in ("cancelled", "failed"):
                pass
            elif not is_own and (task["outcome"] == "failed" or standing.is_late(task)):
                if task_id in self._named and task["outcome"] != "failed" and not task["halt"]:
                    if self._options.deadline is not None:
                        continue
                    self._need_deadline(task)
                elif task_id in self._named and standing.is_late(task) and self._options.deadline is None:
                    self._need_deadline(task)
                else:
                    self.refusals[_held_by_ancestor(line[-1], task)] = None
            elif reopens or not standing.is_late(task) or (self._options.deadline is not None and not task["halt"]):
                continue
            elif task_id in self._named or self._selection.is_bulk:
                self._need_deadline(task)
            else:  # a descendant, whose parent may have gone on without it
                self.refusals[_needs_deadline(task)] = None
            return False
        return True

    def _need_deadline(self, task: asyncpg.Record) -> None:
        if (text := _needs_deadline(task)) not in (texts := self.needs.setdefault("deadline", [])):
            texts.append(text)

    async def _check_handlers(self, connection: Connection) -> None:
        """A handler that has been told to stop cannot go on."""
        if running := await reopening.still_running(connection, list(self.reopening)):
            self.refusals |= dict.fromkeys(map(_still_stopping, running))
            self._close({row["task_id"] for row in running})

    def _check_preview(self) -> None:
        if self._selection.only is not None and not self._options.dry_run:
            shown = set(self._selection.only)
            unseen = [row for row in self.rows if row["ref"] not in shown]
            self.notes += [
                f"Task {task_id!r} stays timed out: reopening it would also run deliveries that were not listed."
                for task_id in dict.fromkeys(row["task_id"] for row in unseen)
            ]
            self._leave(unseen)

    async def _check_steps(self, connection: Connection) -> None:
        options = self._options
        outlines = await entries.outlines(connection, [row["id"] for row in self.rows])
        cut = await fallbacks.cut_short(connection, filter(self.stays_halted, self.rows), outlines)
        for step in options.named_steps:
            if step == options.from_step or not any(step in each.steps for each in cut.values()):
                entries.require_step(outlines.values(), step)
        for row in self.rows:
            whole = self.is_corrected(row) and not self.keeps_steps(row)
            # The consent to a fallback drops nothing, or the clean-up after it would run twice.
            repeat = [step for step in options.repeat if row["id"] not in cut or step not in cut[row["id"]].steps]
            self.plans[row["id"]] = outlines[row["id"]].for_replay(options.from_step, repeat, whole=whole)
        if barred := [row for row in self.rows if self.plans[row["id"]].barring]:
            self.barring = [step for row in barred for step in self.plans[row["id"]].barring]
            self.needs["repeat"] = [f"{_left(barred)}: {repeat_warning(self.barring)}"]
            self._leave(barred)
        self._check_clean_ups(outlines)
        self._check_fallbacks(cut)

    def _check_fallbacks(self, cut: dict[int, fallbacks.Fallback]) -> None:
        doubted = {id for id, each in cut.items() if each.taken_back and set(each.steps) - set(self._options.repeat)}
        if rows := [row for row in self.rows if row["id"] in doubted]:
            self.needs.setdefault("repeat", []).extend(_warnings([(row, cut[row["id"]]) for row in rows]))
            self.fallback_steps = [step for row in rows for step in cut[row["id"]].steps]
            self._leave(rows)

    def _check_clean_ups(self, outlines: dict[int, entries.Outline]) -> None:
        """A handler that stays halted only cleans up, and so builds on nothing."""
        doubts = [
            (row, doubt)
            for row in self.rows
            if not (row["stopping"] and self.stays_halted(row))
            and (
                doubt := clean_ups.in_replay(
                    outlines[row["id"]],
                    self.plans[row["id"]],
                    self._options.repeat,
                    keep_steps=self.keeps_steps(row),
                    error=row["error"],
                    has_new_keys=self.is_corrected(row),
                )
            )
        ]
        self.refusals |= dict.fromkeys(_warnings([each for each in doubts if each[1].is_final]))
        if liftable := [each for each in doubts if not each[1].is_final]:
            self.needs.setdefault("repeat", []).extend(_warnings(liftable))
            self.clean_ups = [step for _, doubt in liftable for step in doubt.steps]
        self._leave([row for row, _ in doubts])

    async def _check_order(self, connection: Connection) -> None:
        ids = await order.overtaken(connection, [row["id"] for row in self.rows], list(self.reopening))
        self.overtaken = [row for row in self.rows if row["id"] in ids]
        consent = self._options.out_of_order
        allowed = {row["ref"] for row in self.overtaken} if consent is True else set(consent or ())
        if passed := [row for row in self.overtaken if row["ref"] not in allowed]:
            self.needs["out_of_order"] = [
                f"{_left(passed)}: {_gone_ahead(passed)} If that does no harm, add --out-of-order."
            ]
            self._leave(passed)
        if self._options.dry_run and (going := [row for row in self.rows if row["id"] in ids]):
            self.notes.append(f"{counted(len(going), 'delivery')} would run out of order: {_gone_ahead(going)}")

    def _leave(self, rows: list[asyncpg.Record]) -> None:
        ids = {row["id"] for row in rows}
        self.rows = [row for row in self.rows if row["id"] not in ids]
        self._close({row["task_id"] for row in rows})

    def _close(self, task_ids: set[str]) -> None:
        """Those of the tasks that were to reopen stay timed out, with all that was to reopen with them."""
        firsts = {self.reopening[each] for each in task_ids if each in self.reopening}
        self.rows = [row for row in self.rows if self.reopening.get(row["task_id"]) not in firsts]
        self.reopening = {task_id: first for task_id, first in self.reopening.items() if first not in firsts}


def repeat_warning(steps: list[asyncpg.Record]) -> str:
    whats = list(dict.fromkeys(map(entries.described, steps)))
    consent = " ".join(f"--repeat {quoted(name)}" for name in dict.fromkeys(row["name"] for row in steps))
    return (
        f"{' and '.join(whats[:_NAMED])}{' and more' if len(whats) > _NAMED else ''} would run a second time, and "
        f"{'are' if len(whats) > 1 else 'is'} unsafe to repeat. Only if that effect is to happen again, add {consent}."
    )


def _warnings(doubts: Sequence[tuple[asyncpg.Record, clean_ups.Doubt | fallbacks.Fallback]]) -> list[str]:
    texts = [f"{_left([row])}: {doubt.warning()}" for row, doubt in doubts[:_NAMED]]
    return texts + [f"And {len(doubts) - _NAMED:,} more like these."] * (len(doubts) > _NAMED)


def _gone_ahead(rows: list[asyncpg.Record]) -> str:
    mailboxes = list(dict.fromkeys(f"{row['agent']} (key {row['key']!r})" for row in rows))
    more = f" and {len(mailboxes) - _NAMED:,} more" if len(mailboxes) > _NAMED else ""
    return (
        f"newer messages have gone ahead in the mailbox of {', '.join(mailboxes[:_NAMED])}{more}, or its state was "
        "imported since, and an older message may overwrite that."
    )


async def withdrawn_by_time_outs(connection: Connection, task_ids: list[str]) -> list[asyncpg.Record]:
    return await connection.fetch(sql.withdrawn_by_time_outs, task_ids)


async def addresses(connection: Connection, ids: list[int]) -> tuple[list[asyncpg.Record], list[asyncpg.Record]]:
    """The dead letters that can run, each with its key, and those whose instance has the message already."""
    fresh: dict[tuple[str, str, str], asyncpg.Record] = {}
    doubles = []
    for row in await connection.fetch(sql.addresses, ids):
        if row["handled"] or fresh.setdefault((row["message_id"], row["agent"], row["key"]), row) is not row:
            doubles.append(row)
    return list(fresh.values()), doubles


def _left(rows: list[asyncpg.Record]) -> str:
    if len(rows) > 1:
        return f"{counted(len(rows), 'delivery')} are not replayed"
    return f"{rows[0]['type']} {rows[0]['message_id']!r} is not replayed"


def _needs_deadline(task: asyncpg.Record) -> str:
    state = "timed out" if task["halt"] else "is past its deadline"
    fix = command("replay", task["task_id"], deadline="1h")
    return f"Task {task['task_id']!r} {state}, so it needs a new deadline, as in: {fix}"


def _held_by_ancestor(task: asyncpg.Record, ancestor: asyncpg.Record) -> str:
    text = f"Task {task['task_id']!r} does not go on alone, as its ancestor {ancestor['task_id']!r} "
    if ancestor["outcome"] == "failed":
        return f"{text}has failed. To do the job again: {command('fork', ancestor['task_id'])}"
    return f"{text}is past its deadline. To go on with both: {command('replay', ancestor['task_id'], deadline='1h')}"


def _still_stopping(row: asyncpg.Record) -> str:
    return (
        f"Task {row['task_id']!r} is not reopened yet: {row['agent']} is still stopping. Replay once it has stopped "
        "or, if its worker has died, run `postbus sweep` first."
    )
