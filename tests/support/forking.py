"""Helpers for tests of task.fork."""

from collections import Counter


class Calls(Counter):
    def step(self, ctx, name, *args, **options):
        """Its result is its name and the count of its calls, as in "draft2"."""

        def call(*_):
            self[name] += 1
            return f"{name}{self[name]}"

        return ctx.step(name, call, *args, **options)


async def settled(bus, starting):
    task = await starting
    await bus.run_until_idle()
    return task


async def result(bus, starting):
    return await (await settled(bus, starting)).result(0)
