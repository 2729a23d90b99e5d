"""What the tests that run a whole trial, or its drills, share."""

import os

import asyncpg
import psutil

from postbus._db.database import Database
from postbus._db.dsn import Dsn
from postbus._tools.chaos.journal import Journal
from postbus._tools.chaos.scratch import Scratch
from postbus._tools.chaos.scratch import sql as scratch_sql
from postbus._tools.chaos.supervisor import Supervisor
from postbus._tools.chaos.workload import worker_bus
from postbus._tools.chaos.workload.subject import Client, Drill
from tests.support import running, until

BRIEFLY = ("--seed", 1, "--duration", 1, "--workers", 3)


def processes_of(scratch):
    """All but the private server's, whose environment cannot be read."""
    found = []
    for process in psutil.process_iter(["environ", "status"]):
        info = process.info
        is_marked = (info["environ"] or {}).get("TMPDIR") == str(scratch)
        if is_marked and info["status"] != psutil.STATUS_ZOMBIE and process.pid != os.getpid():
            found.append(process)
    return found


def database_of(scratch):
    (marker,) = scratch.glob("*/database")
    return marker.read_text()


async def exists(sql, database):
    return await sql.value("SELECT EXISTS (SELECT FROM pg_database WHERE datname = $1)", database)


def after_setup(monkeypatch, statements):
    """Runs them in the scratch database, before any worker starts."""
    call = Supervisor.call

    async def call_and_break(supervisor, method, *arguments):
        answer = await call(supervisor, method, *arguments)
        if method is Scratch.create:
            connection = await asyncpg.connect(answer)
            await connection.execute(statements)
            await connection.close()
        return answer

    monkeypatch.setattr(Supervisor, "call", call_and_break)


# A wait with no time-out, which nothing is about to end, is at rest too.
AT_REST = """SELECT NOT EXISTS (SELECT FROM postbus.pending WHERE run_at IS NOT NULL OR worker IS NOT NULL)
    AND NOT EXISTS (SELECT FROM postbus._stall_checks) AND NOT EXISTS (SELECT FROM postbus._wakeups)
    AND NOT EXISTS (SELECT FROM postbus._tasks WHERE ending = 'halting')"""


async def drilled(dsn, sql, folder, *drills, flaw=""):
    """Runs the drills on one worker in this process, until nothing more can happen. Returns the journals' folder."""
    (journals := folder / "journals").mkdir()
    journal = Journal(journals / "all.jsonl")
    await sql.execute(f"{scratch_sql.create_workload_tables}; {flaw}")
    async with running(worker_bus(dsn, journal)) as bus, Database(Dsn.resolve(dsn), 2) as db:
        await Drill(Client(bus, db, journal, "drill"), folder, 1, None).at_once(*drills)
        await until(lambda: sql.value(AT_REST), 120)
    return journals
