-- name: skip_jit
SET LOCAL jit = off;

-- name: server (any revision)
-- Every role may read all of this, the catalog included.
SELECT pg_backend_pid() AS pid, current_setting('server_version_num')::int / 10000 AS version,
    quote_ident(current_database()) AS database, pg_is_in_recovery() AS is_standby,
    current_setting('autovacuum')::bool AND current_setting('track_counts')::bool AS has_autovacuum,
    EXISTS (SELECT FROM pg_tables WHERE schemaname = 'postbus' AND tablename = 'alembic_version') AS has_schema;

-- name: revision (any revision)
SELECT max(version_num) FROM postbus.alembic_version;

-- name: settings_that_are_off (any revision)
SELECT name, source FROM pg_settings WHERE name = ANY ($1::text[]) AND setting = 'off';

-- name: asynchronous_standbys (any revision)
SELECT FROM pg_stat_replication WHERE current_setting('synchronous_standby_names') = '';

-- name: old_transactions (any revision)
-- Of other roles' sessions, Postgres shows the transaction ids but hides the times.
SELECT pid, usename, state, date_trunc('second', clock_timestamp() - xact_start) AS open_for,
    greatest(age(backend_xid), age(backend_xmin)) AS behind
FROM pg_stat_activity
WHERE datname = current_database() AND pid <> pg_backend_pid() AND usename IS NOT NULL
    AND (backend_xid IS NOT NULL OR backend_xmin IS NOT NULL)
    AND (xact_start IS NULL OR xact_start < clock_timestamp() - $1::interval)
ORDER BY xact_start;

-- name: old_prepared_transactions (any revision)
SELECT quote_literal(gid) FROM pg_prepared_xacts
WHERE database = current_database() AND prepared < now() - $1::interval;

-- name: lagging_slots (any revision)
SELECT quote_literal(slot_name), age(xmin) FROM pg_replication_slots WHERE age(xmin) > $1;

-- name: table_statistics (any revision)
-- A busy table has many dead rows between two vacuums, so dead rows count only where no vacuum came lately.
SELECT format('%I.%I', schemaname, s.relname) AS name, n_dead_tup AS dead, n_live_tup AS live,
    pg_size_pretty(pg_total_relation_size(relid)) AS size,
    n_dead_tup >= greatest(10000, n_live_tup / 2)
        AND coalesce(greatest(last_vacuum, last_autovacuum), '-infinity') < now() - interval '5 minutes' AS unvacuumed,
    s.relname = '_deliveries' AND pg_total_relation_size(relid) > 256 * 2 ^ 20 + 8192.0 * (n_live_tup + n_dead_tup)
        AS oversized,
    EXISTS (SELECT FROM pg_options_to_table(reloptions)
        WHERE CASE option_name WHEN 'autovacuum_enabled' THEN NOT option_value::boolean END) AS exempt
FROM pg_stat_user_tables s JOIN pg_class c ON c.oid = relid WHERE schemaname = 'postbus' ORDER BY 1;

-- name: deliveries_without_worker
SELECT agent, type, count, is_due,
    EXISTS (SELECT FROM postbus._live_workers h WHERE h.handles ? d.agent) AS is_hosted
FROM (
    SELECT agent, type, count(*), min(run_at) <= postbus._clock() AS is_due FROM postbus._deliveries
    WHERE state NOT IN ('dead', 'paused') GROUP BY agent, type
) d
WHERE NOT EXISTS (SELECT FROM postbus._live_workers h WHERE h.handles -> d.agent ?| ARRAY[d.type, '*'])
ORDER BY agent, type;

-- name: unrouted_by_type
SELECT type, count(*), count(DISTINCT topic) AS topics, min(topic) AS topic,
    (SELECT published_at FROM postbus.outbox WHERE position = min(u.position)) AS since
FROM postbus._unrouted u GROUP BY type ORDER BY count(*) DESC, type;

-- name: dead_letters_by_agent
SELECT agent, count(*) FROM postbus._deliveries WHERE state = 'dead' GROUP BY agent ORDER BY 2 DESC, 1;

-- name: subscriptions
SELECT agent, topic, type, key, created_at FROM postbus._subscribers ORDER BY agent, topic, type, key;

-- name: code_versions
SELECT agent, first_seen, subscriptions FROM postbus._versions ORDER BY first_seen;

-- name: workers
-- A worker that is frozen or cut off may come back, and so counts until it is evicted.
SELECT name, handles, declares FROM postbus._workers
UNION ALL
SELECT worker, handles, '{}' FROM postbus._live_workers WHERE worker NOT IN (SELECT name FROM postbus._workers);

-- name: lock_routing
SELECT postbus._lock_routing();

-- name: agent_names
SELECT name FROM postbus._agents ORDER BY 1;

-- name: delete_subscription
DELETE FROM postbus._subscribers WHERE agent = $1 AND topic = $2 AND type IS NOT DISTINCT FROM $3
    AND key IS NOT DISTINCT FROM $4;

-- name: trim_types
-- Takes from agent $1 those of the types $2 that have no subscription left. A message of such a type is then
-- unrouted, not stuck.
UPDATE postbus._agents a SET types = array(SELECT t FROM unnest(types) t WHERE t <> ALL ($2)
    OR EXISTS (SELECT FROM postbus._subscribers s WHERE s.agent = a.name AND s.type = t))
WHERE name = $1;

-- name: deliveries_of_trimmed_types
SELECT agent, count(*) FROM postbus._deliveries d JOIN postbus._agents a ON a.name = d.agent
WHERE agent = ANY ($1) AND state <> 'dead' AND NOT ARRAY[type, '*'] && a.types GROUP BY agent ORDER BY agent;

-- name: tenants_being_erased
SELECT tenant FROM postbus._erasures ORDER BY tenant;
