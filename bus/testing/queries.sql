-- name: disable_fsync (any revision)
-- Each DROP DATABASE would wait for the disk, and the embedded test server never outlives the tests.
ALTER SYSTEM SET fsync = off;

-- name: reload_settings (any revision)
SELECT pg_reload_conf();

-- name: published
-- The messages of the types $1, on the topic $2 if that is not NULL.
SELECT type, payload FROM postbus.outbox WHERE type = ANY ($1) AND topic = coalesce($2, topic) ORDER BY position;

-- name: sample_of_published
-- What a failed assertion lists, with the types $1 first.
SELECT type, topic, sender, left(payload, 300) || CASE WHEN length(payload) > 300 THEN '...' ELSE '' END AS payload,
    message_id IN (SELECT message_id FROM postbus.unrouted) AS is_unrouted, count(*) OVER () AS total
FROM postbus.outbox ORDER BY type = ANY ($1) DESC, position LIMIT 20;

-- name: dead_letters
SELECT message_id, agent, key, failed_at, type, attempts, coalesce(traceback, error) AS error
FROM postbus.dead_letters ORDER BY failed_at;

-- name: strays
SELECT id, agent, coalesce(traceback, error) AS error FROM postbus._failures WHERE starts_with(error, 'Diverged: ')
ORDER BY id;

-- name: read_clock
-- When something is next due. $1 maps the bus's agents to the types that they handle.
-- A backoff is the time that a delivery waits for a retry or for its agent's rate.
WITH clock AS (
    SELECT postbus._clock() AS now
), throttled AS (
    SELECT agent, min(at) + rate_period AS frees_at FROM postbus._starts JOIN postbus._agents ON name = agent, clock
    WHERE at > now - rate_period GROUP BY agent, rate_period, rate_count HAVING sum(count) >= rate_count
), throttled_tenants AS (
    SELECT agent, tenant, min(at) + tenant_rate_period AS frees_at
    FROM postbus._tenant_starts JOIN postbus._agents ON name = agent, clock WHERE at > now - tenant_rate_period
    GROUP BY agent, tenant, tenant_rate_period, tenant_rate_count HAVING sum(count) >= tenant_rate_count
), events AS (
    SELECT CASE WHEN state = 'running' THEN now WHEN resumes THEN run_at
            ELSE greatest(run_at, a.frees_at, t.frees_at) END AS at,
        run_at <= now OR state = 'ready' AND runs > 0 AS is_backoff
    FROM postbus._deliveries LEFT JOIN throttled a USING (agent) LEFT JOIN throttled_tenants t USING (agent, tenant), clock
    WHERE $1::jsonb -> agent ? type AND state IN ('ready', 'waiting', 'running')
    UNION ALL
    SELECT deadline, false FROM postbus._tasks WHERE NOT deadline_is_over
    UNION ALL
    SELECT fails_at, false FROM postbus._unrouted WHERE fails_at IS NOT NULL
)
SELECT now, postbus._skipped() AS lead,
    (SELECT min(at) FROM events WHERE at < 'infinity') AS next_at,
    EXISTS (SELECT FROM events WHERE is_backoff) AND postbus._due_chores() = '{}' AS has_backoff
FROM clock;

-- name: statement_to_set_clock
-- Returns the statement that sets the clock ahead by $1, because a function's definition takes no parameters.
SELECT format($statement$
    CREATE OR REPLACE FUNCTION postbus._skipped() RETURNS interval LANGUAGE sql STABLE PARALLEL SAFE
    AS $$ SELECT interval '%s seconds' $$
$statement$, extract(epoch FROM $1::interval));
