"""The bus from code that has no event loop."""

import asyncio
import gc
import os
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from sqlalchemy import create_engine
from sqlalchemy.orm import Session

from postbus import Agent, Bus, InvalidInput, Message, PostbusError, handler
from tests.support import running


class Square(Message):
    n: int


class Squarer(Agent):
    @handler
    def on_square(self, message: Square, ctx) -> int:
        result = ctx.blocking.step("square", pow, message.n, 2)
        if ctx.task_id:
            ctx.complete(result + ctx.blocking.wait_for("add"))
        return result


async def test_threads_start_tasks_and_wait_for_results(dsn):
    blocking = Bus(dsn).blocking

    def job(n):
        task = blocking.start(Square(n=n))
        task.signal("add", 1)
        return task.result(timeout=30), task.status(), blocking.ask(Square(n=n), to=Squarer)

    def jobs():
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(job, range(8)))

    async with running(Bus(dsn, agents=[Squarer])):
        assert await asyncio.to_thread(jobs) == [(n * n + 1, "completed", n * n) for n in range(8)]
    blocking.close()


@pytest.mark.parametrize("driver", ["sqlalchemy", "psycopg"])
async def test_publishing_joins_a_blocking_transaction(driver, dsn, sql):
    engine = create_engine("postgresql+psycopg://", creator=lambda: psycopg.connect(dsn))
    blocking = Bus().blocking
    with Session(engine) if driver == "sqlalchemy" else psycopg.connect(dsn) as session:
        blocking.publish(Square(n=0), session=session)
        session.rollback()
        blocking.publish_many([Square(n=1)], key="100%", session=session)
        blocking.send(Square(n=2), to="Squarer", session=session)
        blocking.start(Square(n=3), session=session).signal("add", 1, session=session)
        assert await sql.count("messages") == 0
        session.commit()
    engine.dispose()
    assert await sql.column("SELECT payload -> 'n' FROM postbus.messages ORDER BY 1") == [1, 2, 3]
    with pytest.raises(InvalidInput, match="in async code use the bus itself"):
        blocking.publish(Square(n=4), session=sql.connection)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
async def test_it_works_on_both_sides_of_a_fork(dsn, sql):
    blocking = Bus(dsn).blocking
    blocking.publish(Square(n=1))
    others = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'postbus'"
    parents = await sql.column(others)
    if (child := os.fork()) == 0:
        try:
            blocking.publish(Square(n=2))
            gc.collect()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    blocking.publish(Square(n=3))
    assert set(parents) <= set(await sql.column(others))
    blocking.close()
    assert await sql.column("SELECT payload -> 'n' FROM postbus.messages ORDER BY 1") == [1, 2, 3]


async def test_an_open_bus_in_another_loop_points_to_blocking(dsn):
    async with Bus(dsn) as bus:
        with pytest.raises(PostbusError, match=r"use bus\.blocking"):
            await asyncio.to_thread(lambda: asyncio.run(bus.publish(Square(n=1))))
