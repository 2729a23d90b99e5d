"""Trees of tasks, which spend under one budget, join their children, and end in every way.

Limb ─► Grower ─ Limb, as a child task ─► Grower ─► …
"""

import asyncio
from functools import partial
from random import Random
from typing import Literal

from postbus import Budget, Context, handler
from postbus._db.statements import Statements
from postbus._tools.chaos.workload.gates import hold
from postbus._tools.chaos.workload.halts import Renter, Watcher, cancel_tree, start_and_maybe_halt, until_ended
from postbus._tools.chaos.workload.scripted import (
    RETRY,
    Scripted,
    fail_as_told,
    some_fails,
    some_pause,
    work,
)
from postbus._tools.chaos.workload.subject import Client, Drill, Subject

sql = Statements(__file__)

Waits = Literal["never", "join", "join and cancel"]

_TOKENS = 10
_AMPLE = Budget(tokens=1_000_000)
_HANG = 20.0  # seconds. It has an end, since the parent that would cancel it may become a dead letter.


class Limb(Scripted):
    label: str  # also the id of its task
    tokens: int = _TOKENS  # what it spends before it starts its children
    children: tuple["Limb", ...] = ()
    waits: Waits = "join"
    at_least: int | None = None
    timeout: float | None = None
    nap: float = 0
    gate: str | None = None
    gives_up: bool = False


class Grower(Renter):
    @handler(retry=RETRY)
    async def on_limb(self, message: Limb, ctx: Context) -> str:
        async def spend() -> str:
            self.journal.write("spending", task_id=ctx.task_id)
            ctx.spend(tokens=message.tokens, cost=message.tokens / 4)
            return await work(message.pause)

        value = await self.step(ctx, "spend", spend)
        machine = await self.rent(ctx, message.pause)
        try:
            children = [ctx.start(child, to=Grower, task_id=child.label) for child in message.children]
            if children and message.waits != "never":
                await self._join(message, children, ctx)
            if message.nap:
                await ctx.sleep(message.nap)
            await hold(message.gate, message.label)
        finally:
            await self.give_back(ctx, machine, message.pause)
        fail_as_told(message, ctx)
        if message.gives_up:
            ctx.fail("This task fails as told.")
        self.journal.write("returned", message_id=ctx.message_id)
        return value

    async def _join(self, message: Limb, children: list[str], ctx: Context) -> None:
        self.journal.write("joining", task_id=ctx.task_id)
        joined = await ctx.join(children, returns=str, at_least=message.at_least, timeout=message.timeout)
        failures = {child: failure.status for child, failure in joined.failures.items()}
        self.journal.write(
            "joined", task_id=ctx.task_id, results=joined.results, failures=failures, pending=joined.pending
        )
        if message.waits == "join and cancel":
            for child in joined.pending:
                self.journal.write("cancelling", task_id=child)
                if await ctx.cancel(child):
                    self.journal.write("cancelled child", task_id=child)


def _some_limb(chance: Random, label: str, levels: int) -> Limb:
    """`levels` is how many may lie below it."""
    children = [
        _some_limb(chance, f"{label}.{n}", chance.randrange(levels)) for n in range(levels and chance.randint(1, 3))
    ]
    waits: Waits = chance.choice(("never", "join", "join", "join and cancel", "join and cancel"))
    timeout = chance.choice((None, None, 0.3, 1.5))
    if children and timeout and waits == "join and cancel":
        children.append(Limb(label=f"{label}.hung", nap=_HANG))
    return Limb(
        label=label,
        children=tuple(children),
        waits=waits,
        at_least=chance.choice((None, 1, 2)),
        timeout=timeout,
        nap=0 if children else chance.choice((0, 0, 0.3, 1.5)),
        gives_up=chance.random() < 0.15,
        pause=some_pause(chance),
        fails=some_fails(chance),
    )


async def _tree(client: Client, chance: Random) -> None:
    name = client.new_name()
    await start_and_maybe_halt(client, chance, name, _some_limb(chance, name, 2), Grower)


async def _tree_on_a_tight_budget(client: Client, chance: Random) -> None:
    """It has a deadline, because the publisher may be killed before it has raised the budget."""
    name, tokens = client.new_name(), chance.randint(2, 4) * _TOKENS
    client.journal.write("budget", task_id=name, tokens=tokens)
    task = await client.start(name, _some_limb(chance, name, 2), to=Grower, budget=Budget(tokens=tokens), deadline=3)
    if chance.random() < 0.7:
        await asyncio.sleep(chance.uniform(0, 1))
        client.journal.write("raising", task_id=name)
        await task.set_budget(_AMPLE)


def _three_generations(name: str, gate: str | None = None) -> Limb:
    return Limb(label=name, children=(Limb(label=f"{name}.0", children=(Limb(label=f"{name}.0.0", gate=gate),)),))


async def _spend_a_budget(drill: Drill) -> None:
    """The root and its child leave nothing for the grandchild."""
    client = drill.client
    name = client.new_name()
    client.journal.write("budget", task_id=name, tokens=2 * _TOKENS)
    task = await client.start(name, _three_generations(name), to=Grower, budget=Budget(tokens=2 * _TOKENS))
    try:
        await drill.until_true(sql.is_held_or_over, name)
    finally:  # a drill that is given up must strand no task
        client.journal.write("raising", task_id=name)
        await task.set_budget(_AMPLE)


async def _cancel_three_generations(drill: Drill) -> None:
    name = drill.client.new_name()
    with drill.gate() as gate:
        task = await drill.client.start(name, _three_generations(name, gate.path), to=Grower)
        await drill.until(gate.held)
        await cancel_tree(drill.client, task)


async def _give_up_on_children(drill: Drill) -> None:
    """One parent has enough and cancels the rest. Another's time is up, and it fails."""
    client = drill.client
    first, second = client.new_name(), client.new_name()
    with drill.gate() as gate:
        children = Limb(label=f"{first}.0"), Limb(label=f"{first}.1", gate=gate.path)
        content = Limb(label=first, children=children, at_least=1, waits="join and cancel")
        late = Limb(label=second, children=(Limb(label=f"{second}.0", gate=gate.path),), timeout=0.1, gives_up=True)
        for task in [await client.start(limb.label, limb, to=Grower) for limb in (content, late)]:
            await until_ended(drill, task)


async def _wake_a_suspended_parent(drill: Drill) -> None:
    """With no time-out, only the end of its children can wake it."""
    name = drill.client.new_name()
    with drill.gate() as gate:
        children = Limb(label=f"{name}.0", gate=gate.path), Limb(label=f"{name}.1", gives_up=True)
        await drill.client.start(name, Limb(label=name, children=children), to=Grower)
        await drill.until_true(sql.is_suspended, name)


async def _join_and_halt_trees(drill: Drill) -> None:
    await drill.at_once(_spend_a_budget, _cancel_three_generations, _give_up_on_children, _wake_a_suspended_parent)


SUBJECT = Subject(
    agents=lambda journal: [partial(Grower, journal), partial(Watcher, journal)],
    drill=_join_and_halt_trees,
    ways={_tree: 6, _tree_on_a_tight_budget: 2},
)
