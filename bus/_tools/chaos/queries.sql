-- name: count_free_connections (any revision)
-- What the server has left, or the role if that is less.
SELECT least(
    current_setting('max_connections')::int - current_setting('superuser_reserved_connections')::int
        - coalesce(current_setting('reserved_connections', true)::int, 0)
        - (SELECT count(*) FROM pg_stat_activity WHERE datid IS NOT NULL),
    (SELECT rolconnlimit - (SELECT count(*) FROM pg_stat_activity WHERE usename = rolname)
     FROM pg_roles WHERE rolname = session_user AND rolconnlimit >= 0 AND NOT rolsuper));

-- name: quoted_role (any revision)
SELECT quote_ident(current_user);

-- name: create_workload_tables (any revision)
-- What the workload writes with its own SQL. No constraint keeps a duplicate out: the checker must see it.
CREATE SCHEMA chaos
    CREATE TABLE entries (message_id text, number integer, previous text, pid integer)
    CREATE TABLE orders (publish text)
    CREATE TABLE receipts (message_id text);

-- name: progress
SELECT (SELECT count(*) FROM postbus.handled), (SELECT count(*) FROM postbus._deliveries WHERE state <> 'dead');

-- name: has_work_begun
SELECT EXISTS (SELECT FROM postbus.handled);

-- name: is_work_done
-- $1 names the publishers' connections. The connection of a publisher that was killed may yet commit.
-- With nothing pending, the sweeper may still owe a task its time-out, its event or its next undo.
SELECT NOT EXISTS (SELECT FROM pg_stat_activity WHERE datname = current_database() AND application_name = ANY ($1))
    AND NOT EXISTS (SELECT FROM postbus.pending)
    AND NOT EXISTS (SELECT FROM postbus._stall_checks)
    AND NOT EXISTS (SELECT FROM postbus._tasks
        WHERE ending = 'halting' OR outcome IS NULL AND deadline IS NOT NULL AND NOT deadline_is_over);

-- name: workers_to_harm
-- The oldest worker is left out for its first seconds. Were all killed within seconds, none would live to take over.
SELECT pid, EXISTS (SELECT FROM postbus._deliveries d WHERE d.state = 'running' AND d.worker = w.worker) AS is_busy
FROM postbus.workers w
WHERE started_at > (SELECT min(started_at) FROM postbus.workers) OR started_at < now() - interval '10s';

-- name: is_worker_listed
SELECT EXISTS (SELECT FROM postbus._workers WHERE pid = $1);

-- name: terminate_connections (any revision)
-- Up to $2 of the connections named $1, or all if $2 is NULL. The name of the database is what keeps this away from
-- everyone else on the server.
WITH victims AS MATERIALIZED (
    SELECT pid FROM pg_stat_activity
    WHERE datname = current_database() AND application_name = $1 AND usename = session_user
    ORDER BY md5(pid::text) LIMIT $2
)
SELECT count(*) FILTER (WHERE pg_terminate_backend(pid)) FROM victims;
