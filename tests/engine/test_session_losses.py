"""A handler's connection may be lost at any moment, also before the driver knows it. That uses up no attempt."""

import asyncio

import pytest
from sqlalchemy import text

from postbus import Agent, Bus, Message, Retry, handler
from postbus._db.dsn import Dsn
from postbus._engine import session
from tests.support import until
from tests.support.proxy import Proxy


class Entry(Message):
    pass


class SlowToClose(Proxy):
    """Passes on the server's notice that it ends a connection, and holds back the end itself."""

    has_told = False

    def _answer(self, link, data):
        super()._answer(link, data)
        if b"57P01" in data:
            link.flowing.clear()
            self.has_told = True


@pytest.mark.parametrize("moment", ["connecting", "between statements", "before the commit"])
@pytest.mark.parametrize("kind", [Proxy, SlowToClose])
async def test_a_terminated_session_costs_no_attempt(dsn, sql, monkeypatch, moment, kind):
    await sql.execute("CREATE TABLE entries (n int)")
    opened, ended = [], []

    async def terminate(now):
        if now == moment and not ended:
            ended.append(driver := opened[-1])
            await sql.execute("SELECT pg_terminate_backend($1)", driver.get_server_pid())
            await until(lambda: getattr(proxy, "has_told", False) or driver.is_closed())
            await sql.execute("SELECT")  # a turn of the loop, in which the driver reads the notice

    class Watched:
        def __init__(self, real: Dsn):
            self.pooled, self._real = real.pooled, real

        async def connect(self):
            opened.append(connection := await self._real.connect())
            await terminate("connecting")
            return connection

    make_engine = session.make_engine
    monkeypatch.setattr(session, "make_engine", lambda real, size: make_engine(Watched(real), size))

    class Clerk(Agent):
        @handler(retry=Retry(attempts=1))
        async def on_entry(self, message: Entry, ctx):
            db = await ctx.session()
            await db.execute(text("INSERT INTO entries VALUES (1)"))
            await terminate("between statements")
            await db.execute(text("INSERT INTO entries VALUES (2)"))
            await db.commit()
            await terminate("before the commit")

    async with kind(dsn) as proxy, Bus(proxy.url, agents=[Clerk]) as bus:
        await bus.publish(Entry())
        await asyncio.wait_for(bus.run_until_idle(), 30)

    assert ended
    assert await sql.rows("SELECT error FROM postbus.failures WHERE NOT crashed") == []
    assert await sql.column("SELECT n FROM entries ORDER BY n") == [1, 2]
