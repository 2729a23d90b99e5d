"""Orders whose steps have an undo, and which are cancelled, time out, fail or complete. A step's effect is a line in
the journal.

Order ─► Seller ─ TakeBack, as an undo ─► Seller ─► chaos.receipts
            └─ Order, as a child task ─► Seller
"""

from dataclasses import asdict
from functools import partial
from random import Random
from time import monotonic_ns

from postbus import Context, handler
from postbus._db.statements import Statements
from postbus._tools.chaos.workload.gates import hold
from postbus._tools.chaos.workload.halts import Renter, cancel_tree, start_and_maybe_halt, until_ended
from postbus._tools.chaos.workload.scripted import (
    RETRY,
    Scripted,
    fail_as_told,
    some_fails,
    some_pause,
    work,
    write_receipt,
)
from postbus._tools.chaos.workload.subject import Client, Drill, Subject

sql = Statements(__file__)


class Order(Scripted):
    label: str  # also the id of its task
    children: tuple["Order", ...] = ()
    nap: float = 0  # between charging and shipping, as is the gate
    gate: str | None = None
    gives_up: bool = False


class TakeBack(Scripted):
    step: str
    number: int  # of that step, from 0


class Seller(Renter):
    @handler(retry=RETRY)
    async def on_order(self, message: Order, ctx: Context) -> None:
        machine = await self.rent(ctx, message.pause)
        try:
            await self._act(message, ctx, "reserve", 0)
            children = [ctx.start(child, to=Seller, task_id=child.label) for child in message.children]
            await ctx.flush()
            await self._act(message, ctx, "charge", 1)
            if message.nap:
                await ctx.sleep(message.nap)
            await hold(message.gate, message.label)
            await self._act(message, ctx, "ship", 2)
        finally:
            await self.give_back(ctx, machine, message.pause)
        if message.gives_up:
            ctx.fail("This task fails as told.")
        else:
            await ctx.join(children)
        fail_as_told(message, ctx)
        self.journal.write("returned", message_id=ctx.message_id)

    @handler(retry=RETRY)
    async def on_take_back(self, message: TakeBack, ctx: Context) -> None:
        told = ctx.undoing and asdict(ctx.undoing)
        self.journal.write("undoing", task_id=ctx.task_id, message_id=ctx.message_id, told=told)
        await self.step(ctx, "take back", work, message.pause)
        await write_receipt(ctx)
        fail_as_told(message, ctx)

    async def _act(self, order: Order, ctx: Context, step: str, number: int) -> None:
        called_at, key = monotonic_ns(), ctx.idempotency_key(step)

        async def act() -> str:
            self.journal.write("acted", task_id=ctx.task_id, step=step, key=key, called_at=called_at)
            return await work(order.pause)

        undo = TakeBack(step=step, number=number, pause=order.pause / 2, fails=order.fails * (number % 2))
        await self.step(ctx, step, act, undo=undo)


def _some_order(chance: Random, label: str, children: int) -> Order:
    return Order(
        label=label,
        children=tuple(_some_order(chance, f"{label}.{n}", int(chance.random() < 0.2)) for n in range(children)),
        nap=chance.choice((0, 0.3, 1.5)),
        gives_up=chance.random() < 0.25,
        pause=some_pause(chance),
        fails=some_fails(chance),
    )


async def _order(client: Client, chance: Random) -> None:
    name = client.new_name()
    await start_and_maybe_halt(client, chance, name, _some_order(chance, name, chance.choice((0, 0, 1, 2))), Seller)


async def _cancel_before_shipping(drill: Drill) -> None:
    """An order and its child have charged. They are free to ship once they are undone."""
    name = drill.client.new_name()
    with drill.gate() as gate:
        order = Order(label=name, gate=gate.path, children=(Order(label=f"{name}.0", gate=gate.path),))
        task = await drill.client.start(name, order, to=Seller)
        await drill.until(lambda: len({held.label for held in gate.held()}) == 2)
        await cancel_tree(drill.client, task)
        await until_ended(drill, task)


async def _cancel_a_suspended_order(drill: Drill) -> None:
    """No worker has it in memory, so one must retrace it to come to its `finally`."""
    name = drill.client.new_name()
    task = await drill.client.start(name, Order(label=name, nap=3600), to=Seller)
    try:
        await drill.until_true(sql.is_suspended, name)
    finally:  # a drill that is given up must strand no task
        await cancel_tree(drill.client, task)


async def _fail_time_out_and_complete(drill: Drill) -> None:
    client = drill.client
    failing, late, sound = (client.new_name() for _ in range(3))
    await client.start(failing, Order(label=failing, gives_up=True, fails=1), to=Seller)
    await client.start(late, Order(label=late, nap=3600), deadline=1, to=Seller)
    await client.start(sound, Order(label=sound), to=Seller)


async def _undo_orders(drill: Drill) -> None:
    await drill.at_once(_cancel_before_shipping, _cancel_a_suspended_order, _fail_time_out_and_complete)


SUBJECT = Subject(agents=lambda journal: [partial(Seller, journal)], drill=_undo_orders, ways={_order: 8})
