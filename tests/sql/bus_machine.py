"""A state machine that does each thing to the bus and to its model, and compares them after every step.

It stands in for the workers and makes their calls itself, so it decides when each claims, commits and dies.
"""

import json
from collections import Counter
from contextlib import nullcontext
from datetime import timedelta
from itertools import count
from operator import itemgetter

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from postbus import Conflict, NotFound
from postbus._db.database import Evicted
from postbus._model.rows import Finished, MessageRow, Unfinished
from postbus.recovery.prune.passes import prune
from postbus.recovery.replay.deliveries import replay
from tests.sql.bus_model import CRASH_LIMIT, Message, Model
from tests.sql.bus_rig import AGENTS, HOUR, Note

topics = st.sampled_from(["all", "one", "all", "plan", "nowhere"])
keys = st.sampled_from(["a", "b"])
tasks = st.sampled_from([None, "t1", "t2"])
workers = st.sampled_from([0, 1])
picks = st.integers(0, 11)
rarely = st.sampled_from([False, False, False, True])


def picked(items, pick):
    return items[pick % len(items)]


class BusMachine(RuleBasedStateMachine):
    def __init__(self, rig, seen):
        super().__init__()
        self.rig, self.run = rig, rig.run
        self.model = Model(seen=seen)
        self.ids = (f"m{n}" for n in count())
        self.claims = {}  # the last claim of each delivery
        self.every_claim = []
        rig.reset()
        self.workers = [rig.join(), rig.join()]

    def held_by(self, worker):
        return [d for d in self.model.where("running") if d.worker == worker]

    def running(self):
        return self.model.where("running")

    def lost_claims(self):
        held = [self.claims[d] for d in self.running()]
        return [claim for _, claim in sorted(self.every_claim, key=itemgetter(0)) if claim not in held]

    @initialize(backlog=st.lists(st.tuples(topics, keys, tasks), min_size=2, max_size=4))
    def begin_at_work(self, backlog):
        for topic, key, task in backlog:
            self.publish(topic, key, task, is_delayed=False, id=None)
        self.claim(0, AGENTS, 50)

    @rule(topic=topics, key=keys, task=tasks, is_delayed=rarely, id=st.sampled_from([None, "m0", None, "m1"]))
    def publish(self, topic, key, task, is_delayed, id):
        id, delay = id or next(self.ids), HOUR if is_delayed else None
        first = self.model.messages.get(id)
        is_other = first and (first.topic, first.key, first.task) != (topic, key, task)
        with pytest.raises(Conflict) if is_other else nullcontext():
            self.run(self.rig.bus.publish(Note(), topic=topic, key=key, task_id=task, id=id, delay=delay))
        self.model.publish(Message(id, topic, key, task, is_delayed))

    @rule(batch=st.lists(st.tuples(topics, keys), min_size=2, max_size=3), task=tasks, rolls_back=rarely)
    def publish_in_a_transaction(self, batch, task, rolls_back):
        messages = [Message(next(self.ids), topic, key, task) for topic, key in batch]
        self.run(self.rig.publish_together(messages, rolls_back))
        for message in [] if rolls_back else messages:
            self.model.publish(message)

    @rule(
        worker=workers,
        agents=st.just(AGENTS) | st.lists(st.sampled_from(AGENTS), min_size=1, unique=True),
        at_a_time=st.sampled_from([50, 1, 2]),
    )
    def claim(self, worker, agents, at_a_time):
        """All that is due for those agents. Which mailbox comes first is not promised, and varies between runs."""
        while self.claim_some(worker, agents, at_a_time) == at_a_time:
            pass

    def claim_some(self, worker, agents, want, done=None):
        model, claims = self.model, self.rig.claim(self.workers[worker], agents, want, done)
        # When a claim withdraws the late mail of a cancelled task is left open. It must not start or block.
        doomed = [d for d in model.where("queued") if model.is_doomed(d)]
        withdrawn = self.rig.rows("SELECT message_id, agent, key FROM postbus.withdrawn") if doomed else []
        for delivery in doomed:
            if delivery.name in withdrawn:
                model.withdraw(delivery)

        claimable = {d.name: d for d in model.claimable(agents)}
        assert len(claims) == min(want, len(claimable)), f"claimed {claims}, of {list(claimable)}"
        for claim in claims:
            name = claim.message_id, claim.agent, claim.key
            assert name in claimable, f"claimed {name} out of order"
            delivery = claimable.pop(name)
            assert not model.is_doomed(delivery), f"claimed {name} of a cancelled task"
            assert (claim.attempts, claim.crashes) == (delivery.attempts, delivery.crashes)
            assert json.loads(claim.state or "[]") == model.states.get(delivery.mailbox, [])
            model.claim(delivery, worker)
            self.claims[delivery] = claim
            self.every_claim.append((delivery.serial, claim))
        return len(claims)

    @precondition(running)
    @rule(
        pick=picks,
        outgoing=st.lists(st.tuples(topics, keys, rarely), max_size=2),
        outcome=st.sampled_from([None, "completed", "failed"]),
        in_session=st.booleans(),
    )
    def complete(self, pick, outgoing, outcome, in_session):
        delivery = picked(self.running(), pick)
        task = delivery.message.task
        messages = [Message(next(self.ids), topic, key, task, is_delayed) for topic, key, is_delayed in outgoing]
        done = done_with(self.claims[delivery], messages, task and outcome)
        if in_session:
            assert self.run(self.rig.finish_in_session(done)) != self.model.is_doomed(delivery)
            if self.model.is_doomed(delivery):  # rolled back
                return
        else:
            self.rig.exchange(self.workers[delivery.worker], done=[done])
        self.model.complete(delivery, messages, task and outcome)

    @precondition(running)
    @rule(pick=picks, topic=topics, key=keys, outcome=st.sampled_from([None, None, "completed"]))
    def complete_and_claim_in_one_exchange(self, pick, topic, key, outcome):
        delivery = picked(self.running(), pick)
        worker, task = delivery.worker, delivery.message.task
        message = Message(next(self.ids), topic, key, task)
        done = done_with(self.claims[delivery], [message], task and outcome)
        self.model.complete(delivery, [message], task and outcome)
        if self.claim_some(worker, AGENTS, 50, [done]) == 50:
            self.claim(worker, AGENTS, 50)
        if self.rig.rows(
            "SELECT FROM postbus._deliveries WHERE message_id = $1 AND started_at = queued_at", message.id
        ):
            self.model.seen["handed off"] += 1

    @precondition(running)
    @rule(worker=workers, outcome=st.sampled_from(["completed", None]))
    def complete_all_in_one_exchange(self, worker, outcome):
        held = self.held_by(worker)
        self.rig.exchange(
            self.workers[worker], done=[done_with(self.claims[d], [], d.message.task and outcome) for d in held]
        )
        for delivery in held:
            self.model.complete(delivery, [], delivery.message.task and outcome)

    @precondition(running)
    @rule(pick=picks, how=st.sampled_from(["give up", "retry", "give up", "retry later"]))
    def fail(self, pick, how):
        delivery = picked(self.running(), pick)
        self.rig.exchange(self.workers[delivery.worker], undone=[failure_of(self.claims[delivery], how)])
        self.model.fail(delivery, how)

    @rule(worker=workers, times=st.sampled_from([1, 1, 2, CRASH_LIMIT]))
    def crash(self, worker, times):
        for time in range(times):
            if time:
                self.claim(worker, AGENTS, 50)
            dead, held = self.workers[worker], self.held_by(worker)
            assert self.rig.evict(dead) == len(held)
            for delivery in held:
                self.model.crash(delivery)
            with pytest.raises(Evicted):
                self.rig.claim(dead, AGENTS, 1)
            self.workers[worker] = self.rig.join()

    @rule(worker=workers, heard_of=st.integers(0, 2))
    def reconnect(self, worker, heard_of):
        """The answers to its other claims never arrived."""
        held, before = self.held_by(worker), self.workers[worker]
        self.workers[worker] = self.rig.reconnect(before, [self.claims[d].token for d in held[:heard_of]])
        for delivery in held[heard_of:]:
            self.model.release(delivery)
        with pytest.raises(Evicted):
            self.rig.claim(before, AGENTS, 1)

    @precondition(lost_claims)
    @rule(worker=workers, pick=picks, how=st.sampled_from(["complete", "in session", "give up"]))
    def write_for_a_lost_claim(self, worker, pick, how):
        """As after a takeover, a cancel, or a commit whose answer was lost. It changes nothing."""
        claim = picked(self.lost_claims(), pick)
        if claim.id in [self.claims[d].id for d in self.running()]:
            self.model.seen["write beside a successor"] += 1
        done = done_with(claim, [Message(next(self.ids), "all", "a", claim.task_id)], claim.task_id and "failed")
        if how == "complete":
            self.rig.exchange(self.workers[worker], done=[done])
        elif how == "in session":
            assert not self.run(self.rig.finish_in_session(done))
        else:
            self.rig.exchange(self.workers[worker], undone=[failure_of(claim, how)])

    @precondition(lambda self: self.model.tasks)
    @rule(pick=picks, dies_halfway=st.booleans(), how=st.sampled_from(["stop", "complete", "give up"]))
    def cancel(self, pick, dies_halfway, how):
        """A running handler stays until it has cleaned up, and commits nothing, however it ends."""
        model, task = self.model, picked(list(self.model.tasks), pick)
        stops = model.cancel(task)
        if stops and dies_halfway:
            assert self.rig.value("SELECT postbus._cancel($1)", task)
            if victims := model.where("running", task=task):
                self.complete(self.running().index(victims[0]), [("all", "a", False)], "completed", in_session=False)
                self.the_views_show_the_model()
            while self.rig.value("SELECT postbus._withdraw_ended()"):
                pass
        else:
            assert self.run(self.rig.bus.task(task).cancel()) == stops
        if not stops:
            return
        for delivery in model.where("queued", "dead", task=task):
            model.withdraw(delivery)
        for delivery in model.where("running", task=task):
            self.rig.rows("SELECT postbus._go_on_ending($1)", [task])
            self.the_views_show_the_model()
            claim, worker = self.claims[delivery], self.workers[delivery.worker]
            if how == "complete":
                self.rig.exchange(worker, done=[done_with(claim, [], "completed")])
            else:
                ending = Unfinished(claim.id, claim.token, claim.mailbox, "stop")
                self.rig.exchange(worker, undone=[ending if how == "stop" else failure_of(claim, how)])
            model.withdraw(delivery)
        self.rig.rows("SELECT postbus._go_on_ending($1)", [task])
        if model.tasks[task].outcome == "cancelled":
            key = self.rig.value("SELECT key FROM postbus._tasks WHERE task_id = $1", task)
            model.reports.append(Message(None, "TaskCancelled", key, task, touched=model.hour))

    @precondition(lambda self: self.model.where("dead"))
    @rule(pick=picks, by=st.sampled_from(["task", "message", "failed"]), dry_run=rarely)
    def replay(self, pick, by, dry_run):
        dead = self.model.where("dead")
        message = picked(dead, pick).message
        if by == "failed":
            selection = {"failed": True}
        elif by == "task" and message.task:
            selection, dead = {"task_ids": [message.task]}, self.model.where("dead", task=message.task)
        else:
            selection, dead = {"message_id": message.id}, [d for d in dead if d.message is message]
        reruns = self.run(replay(self.rig.db, dry_run=dry_run, out_of_order=True, **selection)).deliveries
        expected = [d for d in dead if not self.model.is_doomed(d)] if dry_run else self.model.replay(dead)
        assert sorted((r.message_id, r.agent, r.key) for r in reruns) == sorted(d.name for d in expected)

    @rule(spares_this_hour=rarely, dead_letters=st.booleans(), unrouted=st.booleans())
    def prune(self, spares_this_hour, dead_letters, unrouted):
        age, before = timedelta(seconds=HOUR / 2 * spares_this_hour), set(self.model.tasks)
        pruned = self.run(prune(self.rig.db, age, dead_letters=dead_letters, unrouted=unrouted))
        expected = self.model.prune(self.model.hour + (not spares_this_hour), dead_letters, unrouted)
        assert (pruned.tasks, pruned.messages) == expected
        for task in before - set(self.model.tasks):
            with pytest.raises(NotFound):
                self.run(self.rig.bus.task(task).replay())

    @rule()
    def let_an_hour_pass(self):
        self.rig.pass_an_hour()
        self.model.hour += 1

    @invariant()
    def the_views_show_the_model(self):
        model, workers = self.model, [worker.name for worker in self.workers]
        expected = Counter(
            [
                *(("message", m.id, m.topic, m.key, m.task) for m in [*model.messages.values(), *model.reports]),
                *(("unrouted", m.id) for m in model.messages.values() if m.is_unrouted),
                *(("pending", *d.name, d.attempts, None) for d in model.where("queued")),
                *(("pending", *d.name, d.attempts, workers[d.worker]) for d in model.where("running")),
                *(("handled", *d.name, d.attempts + 1) for d in model.where("handled")),
                *(("dead", *d.name, d.attempts) for d in model.where("dead")),
                *(("withdrawn", *d.name) for d in model.where("withdrawn")),
                *(("state", *mailbox, *handled) for mailbox, handled in model.states.items()),
                *(("task", id, model.status(id)) for id in model.tasks),
            ]
        )
        stored = self.rig.views()
        assert stored == expected, f"only stored: {list(stored - expected)}; only owed: {list(expected - stored)}"


def done_with(claim, messages, outcome):
    """The state of a mailbox is the list of what it has handled."""
    rows = [
        MessageRow(
            *(m.id, m.task, m.topic, m.key, "Note", "{}"),
            delay=HOUR if m.is_delayed else None,
            sender=claim.agent,
            sender_key=claim.key,
            caused_by=claim.message_id,
        )
        for m in messages
    ]
    ordinal = state = None
    if claim.mailbox is not None:
        ordinal, state = (claim.ordinal or 0) + 1, json.dumps([*json.loads(claim.state or "[]"), claim.message_id])
    return Finished(claim.id, claim.token, claim.mailbox, ordinal, state, rows, None, None, outcome, '"result"')


def failure_of(claim, how):
    kind, delay = "dead" if how == "give up" else "retry", HOUR if how == "retry later" else 0
    return Unfinished(claim.id, claim.token, claim.mailbox, kind, delay, "It failed.")
