"""Derives an agent instance's state afresh from its inbox, in the order handled."""

from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from functools import partial

import asyncpg
from sqlalchemy.ext.asyncio import AsyncEngine

from postbus._db.alchemy import make_engine
from postbus._db.database import LONG_DEADLINE, Database
from postbus._db.dsn import Connection
from postbus._db.statements import Statements
from postbus._engine.retrace.entries import Entry
from postbus._engine.retrace.record import Record
from postbus._model.declaration import Declaration
from postbus._model.errors import NotFound, PostbusError
from postbus._model.rows import Claimed
from postbus._operations import audit
from postbus.recovery.rebuild.rerun import CannotRerun, StoredRun
from postbus.recovery.rebuild.states import replace_states, require_state

sql = Statements(__file__)

_PAGE = 100


@dataclass(frozen=True)
class Rebuilt:
    """The states are JSON. With a `refusal`, nothing was written."""

    tenant: str
    key: str
    messages: int
    stored: str | None = None
    derived: str | None = None
    refusal: str | None = None


class _Refusal(PostbusError):
    pass


async def rebuild(
    db: Database,
    agents: dict[str, Declaration],
    declaration: Declaration,
    key: str | None,
    *,
    tenant: str | None = None,
    version: str,
    check: bool,
    overwrite_imported: bool = False,
) -> AsyncIterator[Rebuilt]:
    """Takes each mailbox with a history, of that key and tenant if they are given. With `check`, nothing is written."""
    require_state(declaration)
    mailboxes = await db.fetch(sql.mailboxes_with_history, declaration.name, tenant, key, deadline=LONG_DEADLINE)
    if key is not None and not mailboxes:
        raise NotFound(
            f"{declaration.name} has handled no message with the key {key!r}, so there is nothing to rebuild from. "
            "Leave the key out to take all of them."
        )
    engine = make_engine(db.dsn, 1)
    try:
        for owner, each in mailboxes:
            derivation = _Derivation(db, engine, agents, declaration, owner, each, version)
            try:
                yield await derivation.derive(check, overwrite_imported)
            except _Refusal as refusal:
                yield Rebuilt(owner, each, derivation.count, refusal=str(refusal))
    finally:
        await engine.dispose()


async def earlier_state(
    db: Database,
    agents: dict[str, Declaration],
    declaration: Declaration,
    tenant: str,
    key: str,
    ordinal: int,
    latest: tuple[int, str | None],
) -> str | None:
    """The state after that many messages. It raises unless the rest lead to `latest`, the stored ordinal and state."""
    engine = make_engine(db.dsn, 1)
    try:
        derivation = _Derivation(db, engine, agents, declaration, tenant, key, "")
        state = await derivation.up_to(ordinal)
        if await derivation.up_to(latest[0]) != latest[1]:
            raise _Refusal("Its handlers now give another state than the stored one: see `postbus rebuild --check`.")
        return state
    finally:
        await engine.dispose()


class _Derivation:
    def __init__(
        self,
        db: Database,
        engine: AsyncEngine,
        agents: dict[str, Declaration],
        declaration: Declaration,
        tenant: str,
        key: str,
        version: str,
    ) -> None:
        self._version = version
        self._db = db
        self._engine = engine
        self._agents = agents
        self._declaration = declaration
        self._key = key
        self._mailbox = declaration.name, tenant, key
        self._state: str | None = None
        self._position = 0
        self._ordinal = 0
        self.count = 0

    async def derive(self, check: bool, overwrite_imported: bool) -> Rebuilt:
        """Workers go on while most of the history is read. Only the last stretch holds the mailbox."""
        agent, tenant, key = self._mailbox
        await self._catch_up(partial(self._db.fetch, deadline=60))

        async def finish(connection: Connection) -> Rebuilt:
            await connection.execute(sql.lock_mailboxes, agent, tenant, [key])
            await self._catch_up(connection.fetch)
            row = await connection.fetchrow(sql.states_of_keys, agent, tenant, [key])
            if self._state is None or (row and row["ordinal"] not in (0, self._ordinal)):
                raise self._pruned()
            stored = row["state"] if row else None
            imported = row["imported"] if row and stored not in (None, self._state) else False
            if imported is not False and not overwrite_imported:
                return Rebuilt(tenant, key, self.count, stored, self._state, _would_lose_import(imported))
            if not check and stored != self._state:
                await replace_states(connection, agent, tenant, {key: self._state}, self._ordinal)
                # Only now is an erase held off. One that has finished has left neither a state nor the history.
                if not (row or await connection.fetch(sql.handled_messages, *self._mailbox, self._position - 1, 1)):
                    raise self._pruned()
                mailbox = {"agent": agent, "tenant": tenant or None, "key": key}
                details = mailbox | {"messages": self.count, "was_imported": imported or None}
                await audit.record(connection, "state rebuilt", {None: details})
            return Rebuilt(tenant, key, self.count, stored, self._state)

        return await self._db.transact(finish)

    async def up_to(self, ordinal: int) -> str | None:
        while (left := min(ordinal - self._ordinal, _PAGE)) > 0:
            rows = await self._db.fetch(sql.handled_messages, *self._mailbox, self._position, left, deadline=60)
            if not rows:
                raise self._pruned()
            for row in rows:
                await self._apply(row)
        return self._state

    async def _catch_up(self, fetch: Callable[..., Awaitable[list[asyncpg.Record]]]) -> None:
        while True:
            rows = await fetch(sql.handled_messages, *self._mailbox, self._position, _PAGE)
            for row in rows:
                await self._apply(row)
            if len(rows) < _PAGE:
                return

    async def _apply(self, row: asyncpg.Record) -> None:
        # The ordinal starts again at 1 where the state was deleted and a worker went on without it.
        if row["ordinal"] not in (1, self._ordinal + 1) or row["payload"] is None:
            raise self._pruned()
        try:
            self._state = await self._rerun(row)
        except (Exception, CannotRerun, BaseExceptionGroup) as error:
            reason = error if isinstance(error, CannotRerun) else f"it raised {error!r}"
            raise _Refusal(
                f"The handler cannot run again on message {row['message_id']!r}: {reason}. "
                "Make it accept its past messages, or set the state with `postbus state import`."
            ) from error
        self._position, self._ordinal, self.count = row["position"], row["ordinal"], self.count + 1

    async def _rerun(self, row: asyncpg.Record) -> str | None:
        declaration = self._declaration
        if row["type"] not in declaration.routing.types:
            raise CannotRerun(f"{declaration.name} no longer has a handler for {row['type']}")
        known = dict(row.items()) | {"id": row["delivery_id"], "agent": declaration.name, "key": self._key, "depth": 0}
        claim = Claimed._make(known.get(name) for name in Claimed._fields)._replace(attempts=row["attempts"] - 1)
        record = Record(self._version, map(Entry.of, row["entries"]), is_handled=True)
        message, dropped = await declaration.receive(claim, row["payload"], was_handled=True)
        if dropped:
            raise CannotRerun(f"it is now {dropped}")
        handler = declaration.routing.matching_handler(message, claim.topic)
        return await StoredRun(self._agents, self._db, self._engine, claim, record).handle(
            handler, message, self._state
        )

    def _pruned(self) -> _Refusal:
        return _Refusal(
            f"Its history was pruned after {self.count} messages, so a rebuild would give a wrong state. "
            "Restore the missing rows of postbus.inbox and postbus.outbox, or use `postbus state import`."
        )


def _would_lose_import(imported: bool | None) -> str:
    cause = "Its state builds on an import" if imported else "An earlier version may have imported its state"
    return f"{cause}, which no message holds. To put the derived state in its place, add --overwrite-imported."
