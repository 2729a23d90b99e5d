"""Why a fork would not be right. Each reason names a remedy."""

import re
from collections.abc import Collection, Iterator

from postbus._engine.retrace import sites
from postbus.recovery._wording import command, listed, quoted
from postbus.recovery.fork.cut import Cut
from postbus.recovery.replay import clean_ups

_NAMED = 10
# Its message's type holds its id, and a caller claims the job by that: see agents/autogen/_teams.py.
_TEAM = (
    "It is the job of an AutoGen team, which is tied to its run_id. Call run_team with a new run_id and, to go on from "
    "a run that completed, with state=await runtime.team_state(...). One that failed can be replayed."
)


def reasons(cut: Cut, repeat: Collection[str]) -> list[str]:
    """Consent to repeat a step is asked for only if nothing else is in the way."""
    if (first := cut.original.first_message()) and first["type"] == f"TeamRun:{cut.original.id}":
        return [_TEAM]
    found = [*_misplaced(cut), *_shared_state(cut), *_cleaned_up(cut, repeat), *_undone(cut), *_children(cut)]
    return list(dict.fromkeys(found or _repeated(cut, repeat)))[:_NAMED]


def _misplaced(cut: Cut) -> Iterator[str]:
    original, task = cut.original, cut.original.task
    if cut.forked is None:
        return
    from_start = "Fork it from its start, with no step."
    if cut.forked not in cut.reruns:
        yield f"Step {cut.step!r} ran for a message that a replay has since taken back. {from_start}"
    if task["outcome"] and task["finished_at"] < cut.at:
        yield f"It had ended before step {cut.step!r} began, so a fork would never end. Name an earlier step."
    if original.first_said and original.first_said < cut.at:
        yield f"Its agents' conversation cannot be set back to step {cut.step!r}. {from_start}"
    if any(row["version"] is None and row["kind"] != "step" for kept in cut.reruns.values() for row in kept.values()):
        yield f"Version 0.1.0 stored the waits or flushes before step {cut.step!r}. {from_start}"
    if cut.has_new_message and (first := original.first_message()):
        handled = {original.uncorrected(each.row["message_id"]) for each in cut.history}
        if cut.forked.row["message_id"] != first["message_id"] or original.uncorrected(first["message_id"]) in handled:
            yield (
                f"The first message had been handled before step {cut.step!r} began, so another would have no effect. "
                "Leave out the step or the message."
            )


def _shared_state(cut: Cut) -> Iterator[str]:
    original, done, again = cut.original, {*cut.history, *cut.given_up}, cut.tasks_to_run_again()
    needed = {
        each.mailbox
        for each in original.deliveries
        if each not in done and not _is_after_end(cut, each.row["message_id"])
    }
    shared = [box for box, row in original.mailboxes.items() if box in needed and not row["is_own"]]
    # A child inherits its parent's key, under which the fork has mailboxes of its own.
    shared += [
        (row["agent"], row["key"])
        for row in original.mailboxes_below
        if (row["top"] in again) != (row["key"] == original.id)
    ]
    for agent, key in shared:
        yield (
            f"It needs the state of {agent} under the key {key!r}, which other tasks share, so a fork can neither copy "
            'it nor set it back. Start a new task. An agent with per="task" can be forked.'
        )


def _is_after_end(cut: Cut, message_id: str) -> bool:
    message = cut.original.messages.get(message_id)
    return bool(message and message["after_end"])


def _cleaned_up(cut: Cut, repeat: Collection[str]) -> Iterator[str]:
    for delivery, kept in cut.reruns.items():
        if doubt := clean_ups.in_fork(delivery.outline, kept, repeat):
            yield doubt.warning(as_fork=True)


def _undone(cut: Cut) -> Iterator[str]:
    task_id, kept = cut.original.id, {(row["delivery_id"], row["name"]) for row in cut.kept_entries()}
    if name := next((row["name"] for row in cut.original.undos if (row["delivery_id"], row["name"]) in kept), None):
        how = (
            "is undone with the original" if cut.original.task["halt"] else "would be undone if the original is stopped"
        )
        anew = command("fork", task_id, from_step=name)
        yield f"Step {name!r} {how}, so a fork cannot rest on it. Run it anew: {anew}"


def _children(cut: Cut) -> Iterator[str]:
    original = cut.original
    for message in original.messages.values():
        task_id = message["task_id"]
        if task_id == original.id or message["after_end"] or message["origin"] is None:
            continue
        if not re.search(rf"(?<![^\W_]){re.escape(original.id)}(?![^\W_])", task_id):
            yield (
                f"Its code chose the id {task_id!r} for a task that it started, so a fork would get that same task. "
                "Start a new task. To allow forks, leave out task_id= or build it from ctx.task_id."
            )
        elif message["message_id"] in cut.messages:
            yield f"Its code chose the id {task_id!r} for a task that it had started by then. Name an earlier step."


def _repeated(cut: Cut, repeat: Collection[str]) -> Iterator[str]:
    original, kept, again = cut.original, {row["position"] for row in cut.kept_entries()}, cut.tasks_to_run_again()
    steps = [
        row
        for delivery in original.deliveries
        if not _is_after_end(cut, delivery.row["message_id"])
        for row in delivery.entries.values()
        if row["once"] and row["position"] not in kept and not sites.follows_a_halt(row["site"])
    ]
    names = dict.fromkeys(row["name"] for row in (*steps, *(r for r in original.unsafe_below if r["top"] in again)))
    taken_over = {name for _, name, _ in cut.unsafe_steps_taken_over()}
    known = taken_over.union(names, *(clean_ups.names(each.outline) for each in original.deliveries))
    if unknown := [name for name in repeat if name not in known]:
        has = f"Those are {listed(names, 50)}." if names else "There is none, so leave it out."
        yield f"{unknown[0]!r} is not one of the once=True steps that the fork would run again. {has}"
    elif unasked := [name for name in names if name not in repeat]:
        consent = " ".join(f"--repeat {quoted(name)}" for name in unasked[:50])
        yield (
            f"It would run {listed(unasked, 50)} a second time, which is unsafe to repeat. Fork from a later step or, "
            f"only if that effect is to happen again, add {consent}."
        )
