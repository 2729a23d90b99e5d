"""A database, worker processes that host tests/apps/scripted.py, and the means to direct and watch them."""

from contextlib import asynccontextmanager

import asyncpg

from postbus import Bus
from tests.apps.scripted import TABLES, Clerk, Errand, Filer
from tests.support import Sql, Workers, until

APP = "tests.apps.scripted:bus"
_OTHERS = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"


@asynccontextmanager
async def staged(dsn, folder):
    """The database must be migrated."""
    folder.mkdir(exist_ok=True)
    (folder / "notes").touch()
    async with Workers(dsn, folder) as workers, Bus(dsn, agents=[Clerk, Filer]) as bus:
        scene = Scene(dsn, folder, workers, bus)
        await scene.connect()
        try:
            await scene.sql.execute(TABLES)
            yield scene
        finally:
            scene.sql.connection.terminate()


class Scene:
    def __init__(self, dsn, folder, workers, bus):
        self.dsn = dsn
        self.folder = folder
        self.workers = workers
        self.bus = bus

    async def connect(self):
        self.sql = await Sql.on(await asyncpg.connect(self.dsn))

    @asynccontextmanager
    async def transaction(self):
        """Yields another connection, in a transaction that commits when the block ends."""
        connection = await asyncpg.connect(self.dsn)
        try:
            async with connection.transaction():
                yield connection
        finally:
            connection.terminate()

    async def worker(self, *options, dsn=None):
        """Returns the process once it has joined."""
        process = await self.workers.start(APP, *options, dsn=dsn)
        await until(lambda: self.name_of(process), 60)
        return process

    async def name_of(self, process):
        return await self.sql.value("SELECT worker FROM postbus.workers WHERE pid = $1", process.pid)

    async def errand(self, name, script="", **address):
        """Publishes an Errand, whose name is also its id and, by default, its key."""
        await self.bus.publish(Errand(name=name, script=script), **{"id": name, "key": name} | address)

    def release(self, name="all", *, process=None):
        """Ends a pause, now and in later runs."""
        (self.folder / f"go.{name}.{process.pid if process else 'all'}").touch()

    def noted(self, event, name=None):
        """The id of the process, for each time that a handler noted the event."""
        notes = (line.split() for line in (self.folder / "notes").read_text().split("\n")[:-1])
        return [int(pid) for what, whose, pid in notes if what == event and name in (None, whose)]

    async def until_noted(self, event, name=None, *, times=1, timeout=30):
        await until(lambda: len(self.noted(event, name)) >= times, timeout)

    async def until_blocked(self, count=1):
        """Waits until that many connections wait for a lock."""
        await until(lambda: self.sql.value(f"SELECT count(*) >= $1 {_OTHERS} AND wait_event_type = 'Lock'", count))

    async def terminate_connections(self, condition="true"):
        """Returns how many there were."""
        return len(await self.sql.column(f"SELECT pg_terminate_backend(pid) {_OTHERS} AND {condition}"))

    async def at_rest(self, timeout=30):
        await self.sql.until_count("pending", 0, timeout)

    async def book(self, key):
        return await self.sql.value("SELECT state -> 'names' FROM postbus.agent_states WHERE key = $1", key)

    async def ledger(self):
        return await self.sql.rows("SELECT name, pid FROM ledger ORDER BY name")

    async def receipts(self):
        return await self.sql.rows(
            "SELECT payload ->> 'name', (payload -> 'pid')::integer FROM postbus.messages "
            "WHERE type = 'Receipt' ORDER BY 1"
        )

    async def failures(self):
        """Every failed attempt and every crash."""
        return await self.sql.rows("SELECT message_id, error FROM postbus.failures ORDER BY 1, failed_at")

    async def attempts(self):
        return dict(await self.sql.rows("SELECT message_id, attempts FROM postbus.handled WHERE agent = 'Clerk'"))
