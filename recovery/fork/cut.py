"""Divides a task at a step: what a fork takes over as done, and what it runs. No I/O.

The cut is the instant at which the step began. What was handled by then is history. A delivery that existed and was not
handled runs again, with the stored entries that owe nothing to what came later. The rest is left for the fork to cause.
"""

import json
from collections import Counter, defaultdict
from datetime import datetime

import asyncpg

from postbus._engine.flushes import address_mark
from postbus._engine.retrace import sites
from postbus._engine.retrace.entries import OPEN, RETRY, TIMER
from postbus._model.errors import InvalidInput
from postbus.recovery._wording import listed
from postbus.recovery.fork.original import Delivery, Original


class Cut:
    """With no step, nothing is taken over."""

    def __init__(self, original: Original, step: str | None, *, has_new_message: bool) -> None:
        self.original = original
        self.step = step
        self.has_new_message = has_new_message
        self.messages: dict[str, asyncpg.Record] = {}  # that were sent, as far as the fork is concerned
        self.history: list[Delivery] = []
        self.given_up: list[Delivery] = []
        self.reruns: dict[Delivery, dict[str, asyncpg.Record]] = {}  # with the entries that each keeps
        self.waiting: set[int] = set()  # the positions of the kept asks that have yet to be answered
        self.ended: dict[str, tuple[str, str | None, str | None]] = {}  # children: status, result and error
        self.restarted: list[str] = []  # children that had begun and not ended
        self.at: datetime = original.task["created_at"]
        self.forked: Delivery | None = None
        if step is not None:
            self.at, self.forked = self._locate(step)
            self._divide()
            self._divide_children()

    def _locate(self, step: str) -> tuple[datetime, Delivery]:
        """Of several deliveries with that step, the one that came to it first."""
        found = []
        names: dict[str, None] = {}
        for delivery in self.original.deliveries:
            message, outline = self.original.messages.get(delivery.row["message_id"]), delivery.outline
            own = {name: row for name, row in delivery.entries.items() if not sites.follows_a_halt(row["site"])}
            if message is None or message["after_end"]:
                continue
            names |= dict.fromkeys(name for name in own if outline.rows[name]["is_shown"])
            names |= dict.fromkeys(filter(None, delivery.failures))
            later = outline.from_step(step).difference(outline.around(step)) if outline.has(step) else set()
            if starts := [row["started_at"] for name, row in own.items() if name in later]:
                found.append((min(starts), delivery))
            elif step in delivery.failures:
                found.append((delivery.failures[step], delivery))
        if not found:
            has = f"Its steps are {listed(names, 50)}." if names else "It has none, so leave the step out."
            raise InvalidInput(
                f"Task {self.original.id!r} has no step {step!r} that is stored or that failed its handler. {has} "
                "For a step of a child, fork that child."
            )
        return min(found, key=lambda each: each[0])

    def _divide(self) -> None:
        original, holders = self.original, self._holders()
        of_message = defaultdict(list)
        for delivery in original.deliveries:
            of_message[delivery.row["message_id"]].append(delivery)
        handled: set[tuple[str, ...]] = set()
        flushed: defaultdict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
        requests: set[str] = set()

        def was_sent(message: asyncpg.Record) -> bool:
            message_id, sender = message["message_id"], message["sender"]
            if message["after_end"]:
                return False
            if message_id in original.replaced:
                return original.replaced[message_id] in self.messages
            if sender is None or message_id == f"postbus.start:{original.id}":
                return bool(message["published_at"] <= self.at)
            if sender == "postbus":  # news of what the fork may never see, unless a handler has acted on it
                return any(map(self._was_handled, of_message[message_id]))
            source = (original.uncorrected(message["caused_by"]), sender, message["sender_key"])
            if source in handled or message_id in requests:
                return True
            address = address_mark(message["type"], message["topic"], message["recipient"], message["task_id"])
            if (message["wants_reply"] and message["task_id"] == original.id) or not flushed[source][address]:
                return False
            flushed[source][address] -= 1
            return True

        # A corrected message comes in the place of the first, as that one's delivery may have sent some in between.
        def place(message: asyncpg.Record) -> tuple[int, int]:
            first = original.messages.get(original.uncorrected(message["message_id"]), message)
            return first["position"], message["position"]

        for message in filter(was_sent, sorted(original.messages.values(), key=place)):
            self.messages[message_id := message["message_id"]] = message
            for delivery in of_message[message_id]:
                source = (original.uncorrected(message_id), *delivery.mailbox)
                if self._was_handled(delivery):
                    self.history.append(delivery)
                    handled.add(source)
                elif delivery.was_given_up and delivery is not self.forked:
                    self.given_up.append(delivery)
                else:
                    is_intact = (
                        holders.get(delivery.mailbox, delivery) is delivery and message["type"] != "postbus.Idle"
                    )
                    is_intact = is_intact and (delivery is self.forked or not self.has_new_message)
                    self.reruns[delivery] = kept = self._kept_entries(delivery) if is_intact else {}
                    for row in kept.values():
                        if row["kind"] == "ask":
                            requests.add(original.uncorrected(row["awaits"]))
                        elif row["kind"] == "flush":
                            flushed[source].update(mark.partition(":")[0] for mark in (row["digest"] or "").split())

    def _was_handled(self, delivery: Delivery) -> bool:
        return delivery.handled_at is not None and delivery.handled_at < self.at and delivery is not self.forked

    def _holders(self) -> dict[tuple[str, str], Delivery | None]:
        """In each mailbox, the one delivery whose stored entries were made on the state as it stood at the cut."""
        holders: dict[tuple[str, str], Delivery | None] = dict.fromkeys(self.original.mailboxes)
        changed_at: dict[tuple[str, str], datetime] = {}
        starts = []
        for delivery in self.original.deliveries:
            times = [row["started_at"] for row in delivery.entries.values()]
            if delivery.handled_at and self._was_handled(delivery):
                changed_at[delivery.mailbox] = delivery.handled_at
            elif began := min(times, default=delivery.handled_at):
                starts.append((began, delivery))
        for began, delivery in sorted(starts, key=lambda each: each[0], reverse=True):
            if delivery.mailbox in holders and began >= changed_at.get(delivery.mailbox, began):
                holders[delivery.mailbox] = delivery
        if self.forked and self.forked.mailbox in holders:
            holders[self.forked.mailbox] = self.forked
        return holders

    def _kept_entries(self, delivery: Delivery) -> dict[str, asyncpg.Record]:
        outline, step = delivery.outline, self.step or ""
        named = outline.from_step(step) if outline.has(step) else set()
        for name, row in outline.rows.items():
            if step in (row["beneath"] or ()):  # a timer that ran out during the step
                named |= outline.from_step(name)
        going, waiting = set(named), set()
        for name, row in delivery.entries.items():
            if name in named or sites.follows_a_halt(row["site"]) or (row["kind"], row["subject"]) == ("sleep", RETRY):
                going.add(name)
            elif not self._stands(row):
                going |= {name} if name in going else outline.from_step(name)
                is_answerable = row["kind"] == "ask" and not (outline.rows[name]["is_lost"] or self.has_new_message)
                if is_answerable and (row["started_at"] <= self.at or self._follows_kept(delivery, row, going)):
                    waiting.add(name)
        if self.has_new_message:  # an answer was given for the old one
            going.update(name for name, row in delivery.entries.items() if row["kind"] == "signal" and row["prompt"])
        kept = {name: row for name, row in delivery.entries.items() if name in waiting or name not in going}
        self.waiting.update(kept[name]["position"] for name in waiting)
        # An id that was drawn for the next step may be its idempotency key.
        last = max((row["position"] for row in kept.values() if row["kind"] != "value"), default=0)
        return {name: row for name, row in kept.items() if row["position"] <= last or row["subject"] == TIMER}

    @staticmethod
    def _follows_kept(delivery: Delivery, ask: asyncpg.Record, going: set[str]) -> bool:
        """Whether the ask is one of several that were sent together, before the handler saw anything that goes."""
        gone = (row for name, row in delivery.entries.items() if name in going)
        return ask["follows"] not in going and not any(
            row["finished_at"] and row["finished_at"] <= ask["started_at"] for row in gone
        )

    def _stands(self, row: asyncpg.Record) -> bool:
        """What involves other deliveries or tasks stands only if it had ended at the cut."""
        if row["is_unanswered"] or (row["status"] in OPEN and row["raised"] is None):
            return False
        involves_others = row["kind"] in ("ask", "join") or row["subject"] == "Context._cancel_task"
        return not involves_others or (row["finished_at"] or row["started_at"]) < self.at

    def _divide_children(self) -> None:
        joins = [row for row in self.kept_entries() if row["kind"] == "join" and row["result"]]
        seen = {task_id: tuple(ending) for row in joins for task_id, *ending in json.loads(row["result"])}
        for message in self.messages.values():
            child = self.original.started.get(task_id := message["task_id"])
            if child is None or child["parent_id"] != self.original.id:
                continue
            if child["outcome"] == "completed" or (child["outcome"] and child["finished_at"] < self.at):
                self.ended[task_id] = (child["outcome"], child["result"], child["error"])
            elif task_id in seen:
                self.ended[task_id] = seen[task_id]
            else:
                self.restarted.append(task_id)

    def kept_entries(self) -> list[asyncpg.Record]:
        kept = [*(each.entries for each in (*self.history, *self.given_up)), *self.reruns.values()]
        return sorted((row for entries in kept for row in entries.values()), key=lambda row: row["position"])

    def unsafe_steps_taken_over(self) -> list[tuple[str, str, str | None]]:
        """The agent, name and function of each."""
        again = self.tasks_to_run_again()
        rows = (*self.kept_entries(), *(row for row in self.original.unsafe_below if row["top"] not in again))
        own = ((row["agent"], row["name"], row["subject"]) for row in rows if row["once"])
        return list(dict.fromkeys((*own, *self.original.guarded)))

    def tasks_to_run_again(self) -> set[str]:
        """Of those that the original started."""
        sent = {message["task_id"] for message in self.messages.values()}
        return (self.original.started.keys() - sent) | set(self.restarted)
