"""What a repair does to the stored entries of deliveries: which go, and which stay but bind no run."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

import asyncpg

from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._engine.flushes import address_mark
from postbus._engine.retrace import sites
from postbus._engine.retrace.entries import OPEN, REPAIRED
from postbus._engine.retrace.stops import ASKED_A_PERSON
from postbus._model.errors import InvalidInput
from postbus.recovery._wording import counted, listed

sql = Statements(__file__)


@dataclass
class Plan:
    """For one delivery. The first three lists hold rows of its outline."""

    going: list[asyncpg.Record] = field(default_factory=list)
    spared: list[asyncpg.Record] = field(default_factory=list)  # in the range that goes, and kept for their effects
    barring: list[asyncpg.Record] = field(default_factory=list)  # unsafe to repeat, and would have to go
    has_new_input: bool = False  # the spared entries ran for another payload or result


class Outline:
    """One delivery's entries. A step that has not ended has no row, though entries within it may."""

    def __init__(self, rows: Iterable[asyncpg.Record] = ()) -> None:
        self.rows = {row["name"]: row for row in rows}
        self._followers: defaultdict[str | None, list[str]] = defaultdict(list)
        for row in self.rows.values():
            self._followers[row["follows"]].append(row["name"])

    def has(self, step: str) -> bool:
        return step in self.rows or any(row["within"] == step for row in self.rows.values())

    def clean_ups(self) -> list[asyncpg.Record]:
        """The steps that began after a halt had cancelled the handler. It cannot go on past them."""
        steps = (row for row in self.rows.values() if row["kind"] == "step" and not row["excused"])
        return [row for row in steps if sites.follows_a_halt(row["site"])]

    def for_replay(self, from_step: str | None = None, repeat: Collection[str] = (), *, whole: bool = False) -> Plan:
        """The named steps go, with all that came after them. With `whole`, as for a corrected payload, all go."""
        named = [step for step in (from_step, *repeat) if step is not None and self.has(step)]
        reach = set(self.rows) if whole else {name for step in named for name in self.from_step(step)}
        plan = self._plan(reach, named, repeat, has_new_input=whole)
        # A request that was withdrawn is sent afresh by any replay.
        needed = [name for name, row in self.rows.items() if row["is_lost"]]
        needed += [name for step in named for name in (step, *self.around(step))]
        rows = (self.rows[name] for name in dict.fromkeys(needed) if name in self.rows and name not in repeat)
        plan.barring = [row for row in rows if _has_taken_effect(row)]
        return plan

    def for_new_result(self, step: str) -> Plan:
        """All that may rest on the step's old result goes."""
        reach = {name for name in self.from_step(step) if step not in (name, *self.around(name))}
        plan = self._plan(reach, (), (), has_new_input=True)
        plan.barring = list(self._finished_once_around(step))
        return plan

    def _plan(self, reach: set[str], named: Collection[str], repeat: Collection[str], *, has_new_input: bool) -> Plan:
        plan, values = Plan(has_new_input=has_new_input), []
        for name, row in self.rows.items():
            if name not in reach or any(each["name"] not in repeat for each in self._finished_once_around(name)):
                continue
            # A flush that stays keeps the same messages from going out twice.
            is_sent = has_new_input and row["kind"] == "flush" and not row["is_old"] and name not in named
            is_sent = is_sent or row["starts_child"]  # its ids are taken, so a run that starts others must stop
            if row["status"] == "started" or (_has_taken_effect(row) and name not in repeat) or is_sent:
                plan.spared.append(row)
            elif has_new_input and row["kind"] == "value":
                values.append(row)
            else:
                plan.going.append(row)
        # What has gone out may hold the time or an id, so the new run needs the same.
        (plan.spared if plan.spared else plan.going).extend(values)
        return plan

    def around(self, name: str) -> Iterator[str]:
        """The steps that it is within, from the inside out."""
        while name in self.rows and (name := self.rows[name]["within"]):
            yield name

    def _finished_once_around(self, name: str) -> Iterator[asyncpg.Record]:
        outer = (self.rows[each] for each in self.around(name) if each in self.rows)
        return (row for row in outer if row["once"] and row["status"] == "done")

    def from_step(self, step: str) -> set[str]:
        """The step and all that the handler saw after it."""
        first, outer = self.rows.get(step), set(self.around(step))
        later = [name for name, row in self.rows.items() if first and _came_after(row, first)]
        # A timer that cancelled it would do so again.
        cancelled = {name for name in (step, *outer) if name in self.rows and self.rows[name]["status"] in OPEN}
        later += [name for name, row in self.rows.items() if cancelled.intersection(row["beneath"] or ())]
        # The steps around it must run again to come to it, and keep what they did before.
        found = self._with_followers([step, *(name for name in later if name not in outer)])
        found |= {name for name in self.rows if not found.isdisjoint(self.around(name))}
        return (found | outer) & self.rows.keys()

    def _with_followers(self, names: list[str]) -> set[str]:
        found = set(names)
        for name in names:
            names += (fresh := [each for each in self._followers[name] if each not in found])
            found.update(fresh)
        return found


def _has_taken_effect(row: asyncpg.Record) -> bool:
    """A finished step that is unsafe to repeat, or an ask for which a callee has begun one."""
    return bool(row["once"] and row["status"] == "done") or row["callee_step"] is not None


def _came_after(row: asyncpg.Record, first: asyncpg.Record) -> bool:
    """Rows are not stored in the order seen: a wait's comes as it begins, and an error's once the handler goes on."""
    if first["seen"] is None and first["is_old"]:
        return bool(row["position"] > first["position"])
    if row["seen"] is not None and first["seen"] is not None:
        return bool(row["seen"] > first["seen"])
    return first["finished_at"] is not None and bool(row["started_at"] > first["finished_at"])


def unsafe(rows: Iterable[asyncpg.Record]) -> list[asyncpg.Record]:
    return [row for row in rows if _has_taken_effect(row)]


def described(row: asyncpg.Record) -> str:
    if row["callee_step"] is None:
        return f"{row['agent']}'s step {row['name']!r}"
    return f"{row['agent']}'s ask {row['name']!r}, for which {row['callee']} began the step {row['callee_step']!r},"


async def outlines(connection: Connection, ids: list[int]) -> dict[int, Outline]:
    rows: dict[int, list[asyncpg.Record]] = {delivery_id: [] for delivery_id in ids}
    starts = [address_mark(*row) for row in await connection.fetch(sql.child_starts, ids)] if ids else []
    for row in await connection.fetch(sql.outlines, ids, starts) if ids else ():
        rows[row["delivery_id"]].append(row)
    return {delivery_id: Outline(own) for delivery_id, own in rows.items()}


def require_step(outlines: Collection[Outline], step: str) -> None:
    if outlines and not any(outline.has(step) for outline in outlines):
        names = dict.fromkeys(name for each in outlines for name, row in each.rows.items() if row["is_shown"])
        has = f"Their steps are {listed(names, 50)}." if names else "They have no stored steps, so leave the step out."
        raise InvalidInput(f"None of the deliveries to replay has a step {step!r}. {has}")


async def carry_out(connection: Connection, plans: dict[int, Plan]) -> list[str]:
    """Returns notes on what stays although it was in the way, and on what else went."""
    plans = {delivery_id: plan for delivery_id, plan in plans.items() if plan.going or plan.spared}
    if not plans:
        return []
    ids = list(plans)
    going = [row for plan in plans.values() for row in plan.going]
    spared = [(row, plan) for plan in plans.values() for row in plan.spared]
    # An ask or a value is found by its place. The others lose theirs, so the handler may come to them anywhere.
    unplaced = [row["position"] for row, _ in spared if row["kind"] in ("step", "flush")]
    marked = [row["position"] for row, plan in spared if plan.has_new_input or row["kind"] == "ask"]
    await connection.execute(sql.unplace_steps, ids, unplaced)
    await connection.execute(sql.mark_entries, ids, marked, REPAIRED)
    outdated = [row["position"] for plan in plans.values() if plan.has_new_input for row in plan.going]
    set_aside = await connection.fetchval(sql.set_aside_queued_signals, ids, outdated)
    await connection.execute(sql.set_undos_aside, ids, [row["position"] for row in going])
    await connection.execute(sql.drop_entries, ids, [row["position"] for row in going])
    await connection.execute(sql.excuse_runs, ids)

    notes = [f"Set aside, as sent before the correction: {counted(set_aside, 'signal')}."] if set_aside else []
    for row, plan in spared:
        if _has_taken_effect(row):
            since = " It ran before the correction, and does not reflect it." if plan.has_new_input else ""
            notes.append(f"{described(row)} is unsafe to repeat, so its outcome is kept.{since}")
        elif row["starts_child"]:
            notes.append(
                f"The children that {row['agent']} has started stay, with what else it flushed. If it now gives them "
                "other messages, it stops. To do the job with other children, use `postbus fork`."
            )
        elif row["kind"] == "flush":
            notes.append(f"What {row['agent']} has flushed stays sent. Only messages that now differ are sent anew.")
    # The caller will send these requests afresh, and the callee must not work twice.
    requests = [row["request"] for row in going if row["request"]]
    if requests and (count := await connection.fetchval(sql.withdraw_requests, requests)):
        notes.append(f"Withdrawn with the dropped asks: {counted(count, 'unfinished request')}.")
    return list(dict.fromkeys(notes))


async def excuse(connection: Connection, ids: list[int], corrected: list[int], error: str | None) -> None:
    """For --keep-steps. A corrected payload may give an unsafe step another name, which must still stop the run."""
    await connection.execute(sql.excuse_entries, ids)
    await connection.execute(
        sql.excuse_answers, ids, corrected, ASKED_A_PERSON if ASKED_A_PERSON in (error or "") else None
    )
    await connection.execute(sql.mark_unsafe_steps, corrected, REPAIRED)
