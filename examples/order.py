"""An order that is reserved, charged and shipped, and taken back if it goes wrong.

    python examples/order.py [ITEM] [--deadline SECONDS]

Nobody delivers to "the moon". Give another item a deadline of a second or two, or cancel it from another shell with the
command that it prints. Kill it at any point and run it again with the same item.
"""

import argparse
import asyncio

from database import database_url

from postbus import Agent, Bus, Context, Message, handler


class Order(Message):
    item: str


class TakeBack(Message):
    action: str


async def shop(action: str, key: str) -> bool:
    """Stands for an API that acts once for each key, and can take back what was done under one."""
    await asyncio.sleep(1)
    print(f"{action} ({key[:8]})", flush=True)
    return action != "ship the moon"


class Orders(Agent):
    @handler
    async def on_order(self, message: Order, ctx: Context) -> str | None:
        for step, opposite in (("reserve", "release"), ("charge", "refund"), ("ship", "recall")):
            action, key = f"{step} {message.item}", ctx.idempotency_key(step)
            # The undo is stored first, so it also goes out for a step that was cut short.
            if not await ctx.step(step, shop, action, key, undo=TakeBack(action=f"{opposite} {message.item}")):
                ctx.fail(f"Could not {action}.")
                return None
        return "shipped"

    @handler
    async def on_take_back(self, message: TakeBack, ctx: Context) -> None:
        assert ctx.undoing
        await ctx.step("take back", shop, message.action, ctx.undoing.idempotency_key)


async def main(item: str, deadline: float) -> None:
    async with Bus(database_url(), agents=[Orders]) as bus:
        await bus.migrate()
        task = await bus.start(Order(item=item), to=Orders, task_id=f"order {item}", deadline=deadline)
        print(f"To cancel: postbus cancel {task.id!r}", flush=True)
        await bus.run_until_idle()
        print(f"The order is {await task.status()}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("item", nargs="?", default="the moon")
    parser.add_argument("--deadline", type=float, default=3600, metavar="SECONDS")
    arguments = parser.parse_args()
    asyncio.run(main(arguments.item, arguments.deadline))
