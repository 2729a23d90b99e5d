"""The doctor's checks of the server and the way to it. They need no schema, and no rights."""

from collections.abc import AsyncIterator
from dataclasses import replace
from datetime import timedelta

from postbus.recovery._wording import counted
from postbus.recovery.doctor.checkup import Patient, Verdict

_UNSAFE_WHEN_OFF = {
    "fsync": "a power cut can corrupt the database",
    "full_page_writes": "a power cut can corrupt the database, unless the file system writes pages whole",
    "synchronous_commit": "a crash can lose messages that were reported as published, and repeat handlers",
}
_SETTINGS = "SELECT name, setting, source FROM pg_settings WHERE name = ANY ($1::text[])"
_ASYNC_STANDBYS = """
SELECT count(*) FROM pg_stat_replication WHERE current_setting('synchronous_standby_names') = ''
"""
# Of other roles' sessions, Postgres shows the transaction ids but hides the times.
_TRANSACTIONS = """
SELECT pid, usename, state, date_trunc('second', clock_timestamp() - xact_start) AS open_for,
    greatest(age(backend_xid), age(backend_xmin)) AS behind
FROM pg_stat_activity
WHERE datname = current_database() AND pid <> pg_backend_pid() AND usename IS NOT NULL
    AND (backend_xid IS NOT NULL OR backend_xmin IS NOT NULL)
    AND (xact_start IS NULL OR xact_start < clock_timestamp() - $1::interval)
ORDER BY xact_start
"""
_PREPARED = """
SELECT quote_literal(gid) FROM pg_prepared_xacts WHERE database = current_database() AND prepared < now() - $1::interval
"""
_FAR_BEHIND = 100_000  # transactions
_SLOTS = f"SELECT quote_literal(slot_name), age(xmin) FROM pg_replication_slots WHERE age(xmin) > {_FAR_BEHIND}"
# A busy table has many dead rows between two vacuums, so those count only where none came lately.
_TABLES = """
SELECT format('%I.%I', schemaname, s.relname) AS name, n_dead_tup AS dead, n_live_tup AS live,
    pg_size_pretty(pg_total_relation_size(relid)) AS size,
    n_dead_tup >= greatest(10000, n_live_tup / 2)
        AND coalesce(greatest(last_vacuum, last_autovacuum), '-infinity') < now() - interval '5 minutes' AS unvacuumed,
    s.relname = '_deliveries' AND pg_total_relation_size(relid) > 256 * 2 ^ 20 + 8192.0 * (n_live_tup + n_dead_tup)
        AS hollow,
    EXISTS (SELECT FROM pg_options_to_table(reloptions)
        WHERE CASE option_name WHEN 'autovacuum_enabled' THEN NOT option_value::boolean END) AS exempt
FROM pg_stat_user_tables s JOIN pg_class c ON c.oid = relid WHERE schemaname = 'postbus' ORDER BY 1
"""
_SLOWS = "Vacuum cannot clear what changed since, so claims slow down."


async def durability(patient: Patient) -> AsyncIterator[Verdict]:
    for name, setting, source in await patient.fetch(_SETTINGS, list(_UNSAFE_WHEN_OFF)):
        if setting == "off":
            remedy = {
                "database": f"Run: ALTER DATABASE ... RESET {name}",
                "user": f"Run: ALTER ROLE CURRENT_USER RESET {name}",
                "database user": f"Run: ALTER ROLE CURRENT_USER IN DATABASE ... RESET {name}",
                "client": f"Remove {name} from the database URL.",
                "command line": f"Remove {name} from the server's command line, and restart it.",
            }.get(source, f"Run: ALTER SYSTEM SET {name} = on; and then: SELECT pg_reload_conf()")
            database = await patient.value("SELECT quote_ident(current_database())")
            yield Verdict("error", f"{name} is off: {_UNSAFE_WHEN_OFF[name]}.", remedy.replace("...", database))
    if await patient.value("SELECT pg_is_in_recovery()"):
        yield Verdict("error", "This server is a standby, where nothing can be published.", "Connect to the primary.")
    elif await patient.value(_ASYNC_STANDBYS):
        yield Verdict(
            "note",
            "Replication is asynchronous, so a failover can lose the last commits.",
            "If that is too much, set synchronous_standby_names.",
        )


async def pooler(patient: Patient) -> AsyncIterator[Verdict]:
    async def backend(of: Patient) -> int:
        return int(await of.value("SELECT pg_backend_pid()"))

    if patient.dsn.pooled:
        yield Verdict("ok", "The URL declares a pooler in transaction mode.")
        return
    # A pooler greets its client with a made-up process id.
    if await backend(patient) == patient.connection.get_server_pid():
        return
    other = replace(patient, connection=await patient.dsn.connect())
    try:
        pairs = {(await backend(patient), await backend(other)) for _ in range(3)}
    finally:
        other.connection.terminate()
    if len(pairs) > 1 or any(ours == theirs for ours, theirs in pairs):
        yield Verdict(
            "error",
            "A pooler in transaction mode, such as PgBouncer, is in the way, and the URL does not say so. It keeps no "
            "prepared statement, LISTEN or session lock for its client.",
            "Add pooler=transaction to the database URL's parameters, or connect to Postgres itself.",
        )
    else:
        yield Verdict(
            "warning",
            "A pooler or proxy is in the way. It seems to give each client a session of its own, which works.",
            "Check that its pool mode is session, with room for all the workers' connections. "
            "If it is transaction, add pooler=transaction to the database URL's parameters.",
        )


async def transactions(patient: Patient) -> AsyncIterator[Verdict]:
    hidden = 0
    for pid, role, state, open_for, behind in await patient.fetch(_TRANSACTIONS, patient.transaction_age):
        if isinstance(open_for, timedelta):
            old = f"open for {open_for} ({state})"
        elif behind > _FAR_BEHIND:
            old = f"open while {behind:,} others began"
        else:
            hidden += state is None
            continue
        yield Verdict(
            "warning",
            f"Process {pid}, of the role {role}, has had a transaction {old}. {_SLOWS}",
            f"Let it end, or run: SELECT pg_terminate_backend({pid}). Set idle_in_transaction_session_timeout.",
        )
    for (name,) in await patient.fetch(_PREPARED, patient.transaction_age):
        yield Verdict(
            "warning",
            f"The prepared transaction {name} was never ended. {_SLOWS}",
            f"Run COMMIT PREPARED {name} or ROLLBACK PREPARED {name}.",
        )
    for name, behind in await patient.fetch(_SLOTS):
        yield Verdict(
            "warning",
            f"The replication slot {name} is {behind:,} transactions behind. {_SLOWS}",
            f"Let its standby catch up, or run: SELECT pg_drop_replication_slot({name})",
        )
    if hidden:
        yield Verdict(
            "note",
            f"This role cannot see the age of {counted(hidden, 'open transaction')} of other roles.",
            "Grant it pg_read_all_stats.",
        )


async def bloat(patient: Patient) -> AsyncIterator[Verdict]:
    if not await patient.value("SELECT current_setting('autovacuum')::bool AND current_setting('track_counts')::bool"):
        yield Verdict(
            "warning",
            "Autovacuum does not run, so every message leaves dead rows behind for good.",
            "Set autovacuum = on and track_counts = on, and reload the server.",
        )
    for table in await patient.fetch(_TABLES):
        name = table["name"]
        if table["exempt"]:
            yield Verdict(
                "warning", f"Autovacuum is off for {name}.", f"Run: ALTER TABLE {name} RESET (autovacuum_enabled)"
            )
        if table["unvacuumed"]:
            yield Verdict(
                "warning",
                f"{name} has about {table['dead']:,} dead rows beside {table['live']:,} live ones, in {table['size']}.",
                f"End any old transaction, and as the table's owner run: VACUUM (ANALYZE) {name}",
            )
        if table["hollow"]:
            yield Verdict(
                "warning",
                f"{name} takes {table['size']} for about {counted(table['live'], 'row')}, as after a large backlog.",
                f"In a quiet moment, since it holds up publishers and workers, run: VACUUM FULL {name}",
            )
