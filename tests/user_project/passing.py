"""A user's tests, which all pass."""

import asyncio
import os
from datetime import timedelta
from functools import partial

import asyncpg
import pytest
import shop
from shop import DAY, Order, Pricing, Quote, Reminder, Shipped, ShippedByAir, Tick, Trial, Warehouse

from postbus import AskFailed, DatabaseUnavailable, DeliveryFailed, InvalidInput, Schedule, TaskTimedOut
from postbus.testing import ScratchBus


@pytest.fixture
async def bus(scratch_bus):
    async with scratch_bus(shop.bus) as bus:
        yield bus


@pytest.mark.parametrize("item", ["tea", "jam"])
async def test_the_applications_own_bus_publishes_to_a_fresh_database(bus: ScratchBus, item):
    await shop.order(item)
    await bus.run_until_idle()
    await bus.assert_published(Shipped(item=item), topic="Shipped", count=1)
    await bus.assert_published(Reminder, count=0)
    assert await bus.published(Order) == [Order(item=item)]


def test_blocking_code_needs_no_async_test(scratch_bus):
    bus = scratch_bus(shop.bus)
    shop.order_from_a_view("tea")
    asyncio.run(bus.run_until_idle())
    assert asyncio.run(bus.published(Shipped)) == [Shipped(item="tea")]


def test_the_bus_gets_its_own_database_back():
    with pytest.raises(DatabaseUnavailable, match="production"):
        shop.order_from_a_view("tea")


async def test_agents_can_be_replaced(scratch_bus):
    async with scratch_bus(shop.bus, agents=[partial(Warehouse, ShippedByAir)]) as bus:
        await shop.order("tea")
        await bus.publish(Trial())  # for an agent that is left out
        await bus.skip(DAY)
        assert await bus.published(Shipped) == [ShippedByAir(item="tea")]


async def test_a_list_is_no_bus(scratch_bus):
    with pytest.raises(InvalidInput, match=r"agents=\["):
        scratch_bus([Warehouse])


async def test_retries_take_no_real_time(bus):
    task = await bus.start(Order(item="rare"))
    await bus.run_until_idle()
    assert await task.result() == 3


async def test_a_deadline_passes_during_a_retry(bus):
    task = await bus.start(Order(item="rare"), deadline=900)
    await bus.run_until_idle()
    assert await task.status() == "timed_out"
    await bus.assert_published(TaskTimedOut, count=1)


async def test_an_expected_dead_letter(bus):
    await shop.order("unicorn")
    await bus.run_until_idle(dead_letters=1)
    await bus.run_until_idle()
    (failure,) = await bus.published(DeliveryFailed)
    assert (failure.attempts, failure.error) == (3, "LookupError: no unicorn in stock")


async def test_timers_fire_in_turn_and_never_early(bus):
    task = await bus.start(Trial())
    await bus.skip(DAY - timedelta(minutes=5))
    assert await bus.published(Reminder) == []
    await bus.skip(DAY + timedelta(minutes=5))
    assert await bus.published(Reminder) == [Reminder(day=1), Reminder(day=2)]
    assert await task.status() == "waiting"
    await bus.skip(7 * DAY)
    assert await task.result(timeout=5) == "lapsed"


async def test_delays_and_deadlines(bus):
    task = await bus.start(Trial(), deadline=3600)
    await bus.publish(Order(item="tea"), delay=7200)
    await bus.skip(3600)
    assert await task.status() == "timed_out"
    await bus.assert_published(Shipped, count=0)
    await bus.skip(3600)
    await bus.assert_published(Shipped)


async def test_a_rate_holds_on_the_skipped_clock(bus, scratch_dsn):
    await bus.publish_many(Quote(item=item) for item in "abc")
    await bus.run_until_idle()
    assert os.environ["POSTBUS_DSN"] == scratch_dsn
    sql = await asyncpg.connect(scratch_dsn)
    count, span = await sql.fetchrow("SELECT count(*), max(started_at) - min(started_at) FROM postbus.handled")
    await sql.close()
    assert count == 3
    assert timedelta(hours=2) <= span < timedelta(hours=2, minutes=1)


async def test_every_tick_fires(scratch_bus):
    async with scratch_bus(schedules=[Schedule("daily", "0 3 * * *", Tick())]) as bus:
        await bus.skip(3 * DAY)
        await bus.assert_published(Tick, count=3)


async def test_a_broken_schedule_raises(scratch_bus):
    async with scratch_bus(schedules=[Schedule("daily", "0 3 * * *", lambda tick: 1 / 0)]) as bus:
        with pytest.raises(ZeroDivisionError):
            await bus.skip(2 * DAY)


async def test_ask_needs_no_worker(bus):
    assert await bus.ask(Quote(item="tea"), to=Pricing) == 3
    with pytest.raises(AskFailed, match="name an item"):
        await bus.ask(Quote(item=""), to=Pricing)
