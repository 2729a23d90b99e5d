"""A user's tests, which all fail."""

import shop
from shop import Order, Shipped, Warehouse


async def test_another_message(scratch_bus):
    async with scratch_bus(agents=[Warehouse]) as bus:
        await bus.publish(Order(item="tea"))
        await bus.run_until_idle()
        await bus.assert_published(Shipped(item="jam"))


async def test_another_topic(scratch_bus):
    async with scratch_bus() as bus:
        await bus.publish(Order(item="tea"))
        await bus.assert_published(Order, topic="orders")


async def test_a_dead_letter(scratch_bus):
    async with scratch_bus(agents=[Warehouse]) as bus:
        await bus.publish(Order(item="unicorn"))
        await bus.run_until_idle()


async def test_no_dead_letter(scratch_bus):
    await scratch_bus().run_until_idle(dead_letters=1)


async def test_a_dead_letter_from_another_worker(scratch_bus):
    async with scratch_bus(shop.bus):
        await shop.bus.publish(shop.Quote(item=""))
        await shop.bus.run_until_idle()
