"""Tells the others that this worker lives, from a thread, so that a blocked event loop does not look dead."""

import asyncio
import json
import logging
import os
import secrets
import socket
import threading
from concurrent.futures import Future
from time import monotonic
from typing import TYPE_CHECKING

from postbus._db.database import Database, is_transient
from postbus._db.dsn import Connection
from postbus._db.listener import MAIL

if TYPE_CHECKING:
    from postbus._engine.run import Run
    from postbus._engine.worker import Worker

log = logging.getLogger("postbus")

_INTERVAL = 0.25
_BLOCKED = 1.0

# Postgres frees this lock the moment the process dies, which tells a killed worker from a slow one.
_HOLD_LOCK = "SELECT pg_advisory_lock_shared(hashtext('postbus.alive'), hashtext($1))"
_JOIN = """
INSERT INTO postbus._workers (name, host, pid, handles, declares, pooled) VALUES ($1, $2, $3, $4, $5, $6)
ON CONFLICT DO NOTHING
"""
# A beat that a database crash loses harms nothing, so it does not wait for the disk.
_BEAT = """
UPDATE postbus._workers me SET beats = beats + 1, last_seen = clock_timestamp(), has_room = $2 WHERE name = $1
RETURNING rechecks, set_config('synchronous_commit', 'off', true), (
    SELECT json_object_agg(agent, ARRAY[before, others]) FROM (
        SELECT agent, count(*) FILTER (WHERE w.name < me.name) AS before, count(*) AS others
        FROM postbus._workers w, jsonb_object_keys(w.handles) agent
        WHERE w.name <> me.name AND w.has_room AND w.last_seen > me.last_seen - interval '1s'
            AND w.handles -> agent @> (me.handles -> agent) AND w.handles -> agent <@ (me.handles -> agent)
        GROUP BY agent) places) AS roster
"""
# Mail that fell to a worker as it filled up is left to whoever has room.
_CALL_OTHERS = f"SELECT pg_notify('{MAIL}', ''), set_config('synchronous_commit', 'off', true)"


class Heartbeat:
    """One identity of a worker. After an eviction the worker takes a new one."""

    def __init__(self, worker: "Worker") -> None:
        self.name = f"{socket.gethostname()[:60]}:{os.getpid()}:{secrets.token_hex(4)}"
        self._worker = worker
        self._loop = asyncio.get_running_loop()
        self._stopped = threading.Event()
        self._joined: Future[None] = Future()
        self._unanswered_since: float | None = None
        self._suspect: Run | None = None
        self._warned = False
        self._recalls = 0
        self._roster: str | None = ""  # unlike any answer, so that the first replaces that of an earlier identity
        self._had_room = False

    async def start(self) -> None:
        self._joined.set_running_or_notify_cancel()
        threading.Thread(target=lambda: asyncio.run(self._main()), name="postbus heartbeat", daemon=True).start()
        await asyncio.wrap_future(self._joined)

    def stop(self) -> None:
        self._stopped.set()

    async def _main(self) -> None:
        async def hold_lock(connection: Connection) -> None:
            await connection.execute(_HOLD_LOCK, self.name)

        dsn = self._worker.connections.dsn
        async with Database(dsn, 1, on_connect=None if dsn.pooled else hold_lock) as db:
            while not self._stopped.is_set() and not self._loop.is_closed():
                try:
                    if not self._joined.done():
                        code = json.dumps(self._worker.handles), json.dumps(self._worker.declares)
                        await db.fetch_once(_JOIN, self.name, socket.gethostname(), os.getpid(), *code, dsn.pooled)
                        self._joined.set_result(None)
                    if not self._loop_is_hung():
                        await self._beat(db)
                except Exception as error:
                    if not self._joined.done() and not is_transient(error):
                        self._joined.set_exception(error)
                        return
                    log.debug("A heartbeat failed: %s", error)
                await asyncio.sleep(_INTERVAL)

    async def _beat(self, db: Database) -> None:
        worker = self._worker
        has_room = not (worker.is_full or worker.draining)
        rows = await db.fetch_once(_BEAT, self.name, has_room, deadline=5)
        if not rows:
            self._loop.call_soon_threadsafe(worker.recall, True)
            return
        rechecks, _, roster = rows[0]
        if rechecks != self._recalls:
            self._loop.call_soon_threadsafe(worker.recall, False)
        if roster != self._roster:
            self._loop.call_soon_threadsafe(worker.lots.place, roster)
        calls_others = roster and self._had_room and not has_room
        self._recalls, self._roster, self._had_room = rechecks, roster, has_room
        if calls_others:
            await db.fetch_once(_CALL_OTHERS, deadline=5)

    def _loop_is_hung(self) -> bool:
        """Warns of a handler that blocks the loop. Past that handler's timeout, which cannot fire, the
        beats stop, so that other workers take over."""
        since = self._unanswered_since
        if since is None:
            self._unanswered_since, self._warned = monotonic(), False
            self._loop.call_soon_threadsafe(setattr, self, "_unanswered_since", None)
            return False
        run = self._worker.run_of(asyncio.current_task(self._loop)) if monotonic() - since > _BLOCKED else None
        # A loop that is merely short of CPU is in another task at each look.
        suspect, self._suspect = self._suspect, run
        if run is None or run is not suspect:
            return False
        if not self._warned:
            self._warned = True
            log.warning(
                "%s has blocked the event loop for over %g s, which stops every other handler on this worker. "
                "Make it a plain `def`, or move the blocking call into asyncio.to_thread.",
                run.handler.name,
                _BLOCKED,
            )
        return run.time_left() < 0
