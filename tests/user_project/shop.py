"""A user's application, which tests/testing/test_fixtures.py copies into a project of its own."""

from datetime import timedelta

from postbus import Agent, Bus, Context, Message, Rate, Reject, Retry, Schedule, handler

DAY = timedelta(days=1)


class Order(Message):
    item: str


class Shipped(Message):
    item: str


class ShippedByAir(Shipped):
    pass


class Trial(Message):
    pass


class Reminder(Message):
    day: int


class Quote(Message):
    item: str


class Tick(Message):
    pass


class Warehouse(Agent):
    def __init__(self, shipped=Shipped):
        self.shipped = shipped

    @handler(retry=Retry(attempts=3, delay=600))
    async def on_order(self, message: Order, ctx: Context) -> None:
        if message.item == "unicorn" or (message.item == "rare" and ctx.attempt < 3):
            raise LookupError(f"no {message.item} in stock")
        ctx.publish(self.shipped(item=message.item))
        if ctx.task_id:
            ctx.complete(ctx.attempt)


class Sales(Agent):
    @handler
    async def on_trial(self, message: Trial, ctx: Context) -> None:
        for day in (1, 2):
            await ctx.sleep(DAY)
            ctx.publish(Reminder(day=day))
            await ctx.flush()
        try:
            ctx.complete(await ctx.wait_for("paid", timeout=7 * DAY))
        except TimeoutError:
            ctx.complete("lapsed")


class Pricing(Agent, rate=Rate(1, per=3600)):
    @handler
    async def on_quote(self, message: Quote, ctx: Context) -> int:
        if not message.item:
            raise Reject("name an item")
        return len(message.item)


bus = Bus(
    "postgresql://shop@/production?host=/no/such/folder",
    agents=[Warehouse, Sales, Pricing],
    schedules=[Schedule("new year", "0 0 1 1 *", Tick())],
)


async def order(item):
    await bus.publish(Order(item=item))


def order_from_a_view(item):
    bus.blocking.publish(Order(item=item))
