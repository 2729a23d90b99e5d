"""What the bus promises, in memory. It imports nothing of Postbus, and knows no locks, tokens or parking.

Time is a count of hours. Whatever is put off, by a delay or a retry, falls due in the next hour.
"""

from collections import Counter
from dataclasses import dataclass, field
from itertools import count

# Counter and Strict have a mailbox for each key, and Planner for each task. Audit has none.
# A dead letter stops a mailbox of Strict.
SUBSCRIBERS = {"one": ["Counter"], "all": ["Counter", "Strict", "Audit"], "plan": ["Planner"], "nowhere": []}
CRASH_LIMIT = 5


@dataclass(eq=False)
class Message:
    id: str
    topic: str
    key: str
    task: str | None
    is_delayed: bool = False
    is_unrouted: bool = False
    touched: int = 0  # the last hour in which anything happened to it


@dataclass(eq=False)
class Delivery:
    message: Message
    agent: str
    key: str
    serial: int
    place: tuple[int, int]  # in its mailbox's line
    due: int
    state: str = "queued"  # or running, dead, handled or withdrawn
    has_run: bool = False
    holds: bool = False  # its mailbox
    worker: int | None = None
    attempts: int = 0
    crashes: int = 0

    @property
    def name(self):
        return self.message.id, self.agent, self.key

    @property
    def mailbox(self):
        return None if self.agent == "Audit" else (self.agent, self.key)


@dataclass
class Task:
    outcome: str | None = None
    is_halted: bool = False
    touched: int = 0


@dataclass
class Model:
    hour: int = 0
    messages: dict[str, Message] = field(default_factory=dict)
    deliveries: list[Delivery] = field(default_factory=list)
    tasks: dict[str, Task] = field(default_factory=dict)
    states: dict[tuple[str, str], list[str]] = field(default_factory=dict)  # the messages that each mailbox handled
    reports: list[Message] = field(default_factory=list)  # the bus's events, under the ids of their causes
    seen: Counter[str] = field(default_factory=Counter)  # the rarer cases
    _serials: count = field(default_factory=count)

    def where(self, *states, task=...):
        return [d for d in self.deliveries if d.state in states and task in (..., d.message.task)]

    def publish(self, message, sender=None):
        if message.id in self.messages:
            self.seen["same id twice"] += 1
            return
        self.messages[message.id], message.touched = message, self.hour
        if message.task:
            self.tasks.setdefault(message.task, Task())
        message.is_unrouted = True
        for agent in SUBSCRIBERS[message.topic]:
            key = (message.task or message.key) if agent == "Planner" else message.key
            if (agent, key) != sender:
                message.is_unrouted = False
                serial, due = next(self._serials), self.hour + message.is_delayed
                self.deliveries.append(Delivery(message, agent, key, serial, (due, serial), due))

    def is_doomed(self, delivery):
        return delivery.message.task is not None and self.tasks[delivery.message.task].is_halted

    def holder(self, mailbox):
        return next((d for d in self.deliveries if d.holds and d.mailbox == mailbox), None)

    def claimable(self, agents):
        due = [d for d in self.where("queued") if d.agent in agents and d.due <= self.hour]

        def head(mailbox):
            line = (d for d in due if d.mailbox == mailbox)
            return self.holder(mailbox) or min(line, key=lambda d: (d.place, d.serial))

        return [d for d in due if d.mailbox is None or d is head(d.mailbox)]

    def claim(self, delivery, worker):
        delivery.state, delivery.worker, delivery.has_run = "running", worker, True
        delivery.holds = delivery.mailbox is not None

    def complete(self, delivery, outgoing, outcome):
        if self.is_doomed(delivery):
            self.seen["commit after cancel"] += 1
            self.withdraw(delivery)
            return
        self._end(delivery, "handled")
        if delivery.mailbox:
            self.states.setdefault(delivery.mailbox, []).append(delivery.message.id)
        for message in outgoing:
            self.publish(message, sender=delivery.mailbox)
        if outcome:
            self.end_task(delivery.message.task, outcome)

    def release(self, delivery):
        delivery.state, delivery.worker = "queued", None

    def fail(self, delivery, how):
        self.release(delivery)
        delivery.attempts, delivery.crashes = delivery.attempts + 1, 0
        delivery.due = self.hour + (how == "retry later")
        if how == "give up":
            self._bury(delivery)

    def crash(self, delivery):
        self.release(delivery)
        delivery.crashes += 1
        if delivery.crashes == CRASH_LIMIT:
            self.seen["crashed out"] += 1
            self._bury(delivery)

    def end_task(self, task_id, outcome):
        task = self.tasks[task_id]
        if task.outcome:
            return False
        task.outcome, task.touched = outcome, self.hour
        return True

    def cancel(self, task_id):
        """Of a task that has ended, it stops what is outstanding."""
        task = self.tasks[task_id]
        if task.is_halted or not (self.end_task(task_id, "cancelled") or self.where("queued", "running", task=task_id)):
            return False
        task.is_halted = True
        return True

    def withdraw(self, delivery):
        self.seen[f"withdrawn while {delivery.state}"] += 1
        self._end(delivery, "withdrawn")

    def replay(self, dead):
        """Returns those that run again."""
        again, place = [d for d in dead if not self.is_doomed(d)], (self.hour, next(self._serials))
        for delivery in again:
            self.seen["replayed"] += 1
            delivery.state, delivery.place, delivery.attempts, delivery.crashes = "queued", place, 0, 0
            if (task := self.tasks.get(delivery.message.task)) and task.outcome == "failed":
                task.outcome = None
        return again

    def prune(self, before, dead_letters, unrouted):
        """Returns how many tasks and messages go. A task goes whole or not at all."""

        def may_go(messages):
            states = {d.state for d in self.deliveries if d.message in messages}
            return (
                all(m.touched < before and (unrouted or not m.is_unrouted) for m in messages)
                and not states & {"queued", "running"}
                and (dead_letters or "dead" not in states)
            )

        everything = [*self.messages.values(), *self.reports]
        tasks = [
            id
            for id, task in self.tasks.items()
            if (task.outcome or self.where("dead", task=id))
            and task.touched < before
            and may_go([m for m in everything if m.task == id])
        ]
        gone = [m for m in everything if m.task in tasks or (m.task is None and may_go([m]))]
        self.messages = {id: m for id, m in self.messages.items() if m not in gone}
        self.reports = [m for m in self.reports if m not in gone]
        self.deliveries = [d for d in self.deliveries if d.message not in gone]
        for id in tasks:
            del self.tasks[id]
            self.states.pop(("Planner", id), None)
        self.seen.update({"task pruned": len(tasks), "message pruned": sum(m.task is None for m in gone)})
        return len(tasks), len(gone)

    def status(self, task_id):
        def can_go_on(delivery):
            holder = self.holder(delivery.mailbox)
            return holder is None or holder.state != "dead"

        live = self.where("queued", "running", task=task_id)
        delayed = [d for d in live if d.due > self.hour and not d.has_run]
        if outcome := self.tasks[task_id].outcome:
            return outcome
        if any(can_go_on(d) for d in live if d not in delayed):
            return "running"
        if self.where("dead", task=task_id) and not delayed:
            return "failed"
        return "waiting" if live else "stalled"

    def _end(self, delivery, state):
        delivery.state, delivery.worker, delivery.holds = state, None, False
        delivery.message.touched = self.hour

    def _bury(self, delivery):
        self._end(delivery, "dead")
        delivery.holds = delivery.agent == "Strict"
        message = delivery.message
        self.reports.append(Message(message.id, "DeliveryFailed", message.key, message.task, touched=self.hour))
