-- Where a statement compares its last parameter with a tenant, null means all tenants. See filtering.py.

-- name: bus_counts
SELECT postbus._clock() AS now,
    (SELECT count(*) FROM postbus._deliveries WHERE state = 'dead' AND ($1::text IS NULL OR tenant = $1)) AS dead_letters,
    (SELECT count(*) FROM postbus._open_waits WHERE NOT is_over AND ($1::text IS NULL OR tenant = $1)) AS approvals,
    (SELECT count(*) FROM postbus.workers) AS workers,
    (SELECT tenant FROM postbus.outbox WHERE tenant <> '' ORDER BY tenant LIMIT 1) IS NOT NULL AS has_tenants;

-- name: overview_counts
-- A task that ctx.fail or its deadline ended stays so for ever, and needs attention only while that is news, or while
-- its clean-up or undo is stuck. A task whose deliveries have no worker counts as running, yet gets nowhere. For a pause
-- or a time-out, only the task that causes it is listed, and not its descendants. `diverged` counts among the newest
-- dead letters.
WITH own AS NOT MATERIALIZED (SELECT * FROM postbus._tasks WHERE $1::text IS NULL OR tenant = $1),
open AS MATERIALIZED (
    SELECT task_id, created_at, status FROM postbus._open_task_statuses WHERE $1::text IS NULL
    UNION ALL
    SELECT task_id, (SELECT created_at FROM postbus._tasks t WHERE t.task_id = s.task_id), status
    FROM postbus._statuses_of(array(SELECT task_id FROM own WHERE outcome IS NULL)) s WHERE $1::text IS NOT NULL
), unserved AS MATERIALIZED (
    SELECT DISTINCT task_id FROM postbus._backlog JOIN postbus._unserved USING (agent, type)
    WHERE $1::text IS NULL OR tenant = $1
), ended AS MATERIALIZED (
    SELECT task_id, created_at, 0 AS rank FROM own WHERE task_id = ANY (array(
        SELECT task_id FROM postbus._deliveries WHERE state = 'dead' AND (stopping OR message_id ^@ 'postbus.undo:')
        UNION
        SELECT (SELECT task_id FROM postbus.outbox m WHERE m.message_id = u.message_id) FROM postbus._unrouted u
        WHERE message_id ^@ 'postbus.undo:'))
    UNION ALL
    SELECT task_id, created_at, 1 FROM unserved, LATERAL (
        SELECT created_at FROM postbus._tasks t WHERE t.task_id = unserved.task_id AND ending IS NOT NULL OFFSET 0) t
    UNION ALL
    SELECT task_id, created_at, 1 FROM own
    WHERE outcome IN ('failed', 'timed_out') AND finished_at > (SELECT postbus._clock() - interval '1 day')
        AND (outcome = 'failed' OR coalesce(halted_by, task_id) = task_id)
), stuck AS MATERIALIZED (
    SELECT task_id, created_at, 1 AS rank FROM open
    WHERE status IN ('failed', 'stalled') OR status IN ('running', 'waiting') AND task_id IN (SELECT task_id FROM unserved)
    UNION ALL
    SELECT task_id, created_at, min(rank) FROM (
        SELECT * FROM ended
        UNION ALL
        SELECT task_id, created_at, 2 FROM postbus._tasks t
        WHERE ($1::text IS NULL OR tenant = $1) AND CASE WHEN postbus._pauses(t) THEN outcome IS NULL
            OR task_id IN (SELECT DISTINCT parent_id FROM postbus._tasks WHERE parent_id IS NOT NULL AND outcome IS NULL)
            OR postbus._has_outstanding(task_id) END
    ) causes GROUP BY task_id, created_at
)
SELECT array(SELECT task_id FROM stuck ORDER BY rank, created_at DESC, task_id DESC LIMIT 8) AS newest_stuck,
    (SELECT count(*) FROM stuck) AS stuck_count,
    (SELECT coalesce(json_object_agg(status, count), '{}') FROM (
        SELECT status, sum(count) AS count FROM (
            SELECT status, count(*) FROM open GROUP BY status
            UNION ALL
            SELECT outcome, count(*) FROM own WHERE outcome IS NOT NULL GROUP BY outcome
        ) parts GROUP BY status) counts) AS tasks,
    (SELECT count(*) FROM (
        SELECT id FROM postbus._deliveries WHERE state = 'dead' AND ($1::text IS NULL OR tenant = $1)
        ORDER BY id DESC LIMIT 1000) d
     WHERE (SELECT starts_with(error, 'Diverged: ') FROM postbus._last_failure(d.id))) AS diverged,
    CASE WHEN $1::text IS NULL THEN (SELECT count(*) FROM postbus._unrouted)
        ELSE (SELECT count(*) FROM postbus._unrouted JOIN postbus.outbox USING (message_id) WHERE tenant = $1)
        END AS unrouted,
    CASE WHEN $1::text IS NULL THEN EXISTS (SELECT FROM postbus.outbox)
        ELSE (SELECT tenant FROM postbus.outbox WHERE tenant >= $1 AND tenant <> '' ORDER BY tenant LIMIT 1)
            IS NOT DISTINCT FROM $1 END AS has_messages;

-- name: describe_stuck_tasks
SELECT t.task_id, t.status, left(t.error, 300) AS error, t.created_at, t.tenant,
    (SELECT loop_found FROM postbus._tasks WHERE task_id = c.id) AS loop_found,
    (SELECT over_budget FROM postbus._tasks WHERE task_id = c.id) AS over_budget,
    (SELECT unpriced_model FROM postbus._tasks WHERE task_id = c.id AND lacks_price) AS unpriced_model,
    CASE WHEN t.status = 'stalled' THEN (
        SELECT min(type) FROM postbus.unrouted WHERE task_id = c.id) END AS unrouted_type,
    own.holds_work, (SELECT status FROM postbus.undos WHERE task_id = c.id AND status IN ('dead', 'unrouted') LIMIT 1) AS undo,
    EXISTS (SELECT FROM postbus._deliveries WHERE task_id = c.id AND stopping AND state = 'dead') AS has_dead_clean_up,
    CASE WHEN t.status IN ('running', 'waiting') OR own.is_ending THEN (
        SELECT min(agent) FROM (SELECT DISTINCT agent, type FROM postbus._backlog WHERE task_id = c.id OFFSET 0) b
        WHERE NOT EXISTS (SELECT FROM postbus._live_workers h WHERE h.handles -> b.agent ?| ARRAY[b.type, '*'])
    ) END AS unserved_agent
FROM unnest($1::text[]) WITH ORDINALITY c (id, place),
    LATERAL (SELECT * FROM postbus.tasks WHERE task_id = c.id OFFSET 0) t,
    LATERAL (
        SELECT ending IS NOT NULL AS is_ending, outcome IS NOT NULL AND postbus._pauses(p)
            AND (EXISTS (SELECT FROM postbus._open_child(c.id)) OR postbus._has_outstanding(c.id)) AS holds_work
        FROM postbus._tasks p WHERE task_id = c.id OFFSET 0) own
ORDER BY c.place;

-- name: longest_unserved_agents
-- As the view _unserved, which has no tenants.
SELECT agent, sum(count)::bigint AS count, min(since) AS since FROM (
    SELECT agent, type, count(*), min(run_at) AS since FROM postbus._backlog WHERE $1::text IS NULL OR tenant = $1
    GROUP BY agent, type OFFSET 0
) b WHERE NOT EXISTS (SELECT FROM postbus._live_workers h WHERE h.handles -> b.agent ?| ARRAY[b.type, '*'])
GROUP BY agent ORDER BY since LIMIT 5;

-- name: workers
-- The list includes the workers that have gone silent, until the sweeper evicts them.
WITH live AS MATERIALIZED (SELECT worker, host, pid, agents, started_at, last_seen FROM postbus.workers)
SELECT w.*, coalesce(r.running, 0) AS running FROM (
    SELECT *, true AS is_live FROM live
    UNION ALL
    SELECT name, host, pid, array(SELECT jsonb_object_keys(handles)), started_at, last_seen, false
    FROM postbus._workers WHERE name NOT IN (SELECT worker FROM live)
) w LEFT JOIN (
    SELECT worker, count(*) AS running FROM postbus._deliveries WHERE state = 'running' GROUP BY worker
) r USING (worker)
ORDER BY started_at, worker;

-- name: agents
SELECT agent, concurrency, rate_count, extract(epoch FROM rate_period)::float8 AS rate_seconds, workers, backlog, since,
    coalesce(u.count, 0) AS unserved, running, dead, pending - running - backlog AS later
FROM postbus._agent_counts
LEFT JOIN (SELECT agent, sum(count)::bigint AS count FROM postbus._unserved GROUP BY agent) u USING (agent)
ORDER BY agent;

-- name: agents_of_tenant
-- Those among $1 that are declared, and those that owe the tenant $2 something, with its deliveries alone counted.
WITH due AS (SELECT agent, type, count(*) FROM postbus._backlog WHERE tenant = $2 GROUP BY agent, type),
owed AS (
    SELECT agent, count(*) FILTER (WHERE state = 'dead') AS dead FROM postbus._deliveries WHERE tenant = $2 GROUP BY agent
)
SELECT agent, coalesce(dead, 0) AS dead, coalesce(backlog, 0) AS backlog, coalesce(unserved, 0) AS unserved
FROM (SELECT name AS agent FROM postbus._agents WHERE name = ANY ($1)) declared FULL JOIN owed USING (agent)
LEFT JOIN (
    SELECT agent, sum(count)::bigint AS backlog, sum(count) FILTER (WHERE NOT EXISTS (
        SELECT FROM postbus._live_workers h WHERE h.handles -> due.agent ?| ARRAY[due.type, '*']))::bigint AS unserved
    FROM due GROUP BY agent
) b USING (agent)
ORDER BY agent;

-- name: busiest_flows
-- Who sent what where, among the recent messages.
SELECT sender, CASE WHEN recipient IS NULL THEN topic END AS topic, type, recipient
FROM (
    SELECT sender, topic, type, recipient FROM postbus.outbox WHERE $2::text IS NULL OR tenant = $2
    ORDER BY position DESC LIMIT 20000
) m GROUP BY 1, 2, 3, 4 ORDER BY count(*) DESC, 1, 2, 3, 4 LIMIT $1;

-- name: subscriptions
-- The subscriptions to the topics $1 and to prefixes come first. `types` is null for an agent that takes any.
-- Participants subscribe to a topic that nobody publishes to. A tenant gets only those that take one of $1, since
-- another's topic may tell of another tenant.
SELECT s.topic, s.agent, CASE
    WHEN bool_and(s.type IS NOT NULL) THEN array_agg(DISTINCT s.type)
    WHEN '*' <> ALL (a.types) THEN a.types END AS types
FROM postbus._subscribers s JOIN postbus._agents a ON a.name = s.agent WHERE s.topic <> 'postbus.sent-only'
    AND ($3::text IS NULL OR s.topic = ANY ($1) OR right(s.topic, 1) = '*' AND left(s.topic, -1) = ANY (array(
        SELECT left(topic, length) FROM unnest($1::text[]) topic, postbus._prefix_lengths)))
GROUP BY s.topic, s.agent, a.name
ORDER BY s.topic = ANY ($1) OR right(s.topic, 1) = '*' DESC, s.topic, s.agent LIMIT $2;

-- name: unrouted_groups
-- Only the outbox knows a message's recipient, so at most $1 messages of a topic and type are looked up and counted.
SELECT u.topic, u.type, m.recipient, count(*), u.count > $1 AS is_cut, max(m.task_id) AS task_id, max(m.sender) AS sender
FROM (SELECT topic, type, count(*) FROM postbus._unrouted GROUP BY topic, type ORDER BY count DESC, topic, type LIMIT 30) u,
    LATERAL (SELECT message_id FROM postbus._unrouted WHERE topic = u.topic AND type = u.type LIMIT $1) counted,
    LATERAL (SELECT recipient, task_id, sender FROM postbus.outbox WHERE message_id = counted.message_id OFFSET 0) m
GROUP BY u.topic, u.type, u.count, m.recipient ORDER BY count(*) DESC, u.topic, u.type, m.recipient LIMIT 30;

-- name: unrouted_groups_of_tenant
SELECT u.topic, u.type, m.recipient, count(*), false AS is_cut, max(m.task_id) AS task_id, max(m.sender) AS sender
FROM postbus._unrouted u JOIN postbus.outbox m USING (message_id) WHERE m.tenant = $1
GROUP BY u.topic, u.type, m.recipient ORDER BY count(*) DESC, u.topic, u.type, m.recipient LIMIT 30;

-- name: clock
SELECT postbus._clock();

-- name: binned_starts
SELECT date_bin($2, created_at, $1) AS start, count(*) FROM postbus._tasks WHERE tenant = $3 AND created_at >= $1 GROUP BY 1;

-- name: reading_now
SELECT * FROM postbus._reading();

-- name: sample_before
-- The last sample before $1, else the first of all.
SELECT * FROM postbus._samples
WHERE at = coalesce((SELECT max(at) FROM postbus._samples WHERE at < $1), (SELECT min(at) FROM postbus._samples));

-- name: binned_samples
SELECT date_bin($3, at, $1) AS start, max(at) AS at, max(published) AS published, max(handled) AS handled,
    max(failed) AS failed, max(backlog) AS backlog, max(oldest_wait) AS oldest_wait
FROM postbus._samples WHERE at >= $1 AND at < $2 GROUP BY 1 ORDER BY 1;

-- name: task_standing
SELECT outcome IS NOT NULL AS has_ended, is_active, postbus._is_paused(t) AS is_paused, postbus._is_final(t) AS is_final,
    is_active AND (halt IS NULL OR postbus._left_to_cancel(t) <> '{}') AS may_cancel,
    ((outcome IS DISTINCT FROM 'completed' OR halt IS NOT NULL) AND deadline <= postbus._clock()
        AND NOT postbus._is_final(t)) IS TRUE AS is_late
FROM postbus._tasks t, LATERAL (SELECT outcome IS NULL OR postbus._has_outstanding($1) AS is_active OFFSET 0) work
WHERE task_id = $1 AND ($2::text IS NULL OR tenant = $2);

-- name: runs_of_task
-- The runs that a live worker is busy with. `run` is what a chunk calls its attempt.
SELECT message_id, agent, key, runs AS run FROM postbus._deliveries d
WHERE task_id = $1 AND state || '' = 'running' AND worker IN (SELECT worker FROM postbus.workers);

-- name: messages_of_task_matching
-- Those whose payloads match the pattern $2.
SELECT array(SELECT message_id FROM postbus.outbox WHERE task_id = $1 AND payload ~ $2);

-- name: usage_of_task
SELECT agent, tokens, cost FROM postbus.usage WHERE task_id = $1 ORDER BY cost DESC, tokens DESC, agent;

-- name: states_of_task
SELECT s.agent, nullif(s.tenant, '') AS tenant, s.key, s.updated_at, s.key <> $1 AS is_shared, count(*) OVER () AS total
FROM (
    SELECT agent, tenant, key FROM postbus.inbox WHERE task_id = $1
    UNION SELECT agent, tenant, key FROM postbus._deliveries WHERE task_id = $1
) i JOIN postbus._states s USING (agent, tenant, key) WHERE s.state IS NOT NULL
ORDER BY is_shared, s.agent, s.key LIMIT $2 OFFSET $3;

-- name: turns_of_task
SELECT conversation, position, left(speaker, 200) AS speaker, left(text, 8000) AS text, length(text) > 8000 AS is_cut,
    octet_length(text) AS bytes, left(data::text, 8000) AS data, left(handoff, 200) AS handoff, said_at,
    count(*) OVER () AS total
FROM postbus.transcripts WHERE task_id = $1 ORDER BY said_at, position LIMIT $2 OFFSET $3;

-- name: payload_value
-- This statement and those below give the first $1 characters of one stored value, and its size in bytes.
SELECT left(payload, $1), octet_length(payload) FROM postbus.outbox
WHERE message_id = $2 AND ($3::text IS NULL OR tenant = $3);

-- name: result_value
SELECT left(result, $1), octet_length(result) FROM postbus._tasks WHERE task_id = $2 AND ($3::text IS NULL OR tenant = $3);

-- name: state_value
-- Here a null tenant means the mailbox that has none.
SELECT left(state, $1), octet_length(state) FROM postbus._states WHERE (agent, key, tenant) = ($2, $3, coalesce($4, ''));

-- name: reply_value
SELECT left(reply, $1), octet_length(reply) FROM postbus.inbox
WHERE (message_id, agent, key) = ($2, $3, $4) AND ($5::text IS NULL OR tenant = $5);

-- name: step_value
-- A step keeps its first message's id, so it is found by its delivery.
SELECT left(result, $1), octet_length(result) FROM postbus._steps WHERE name = $5 AND delivery_id IN (
    SELECT delivery_id FROM postbus.inbox WHERE (message_id, agent, key) = ($2, $3, $4)
    UNION ALL SELECT delivery_id FROM postbus._withdrawn WHERE (message_id, agent, key) = ($2, $3, $4)
    UNION ALL SELECT id FROM postbus._deliveries WHERE task_id = $6 AND (message_id, agent, key) = ($2, $3, $4))
    AND ($7::text IS NULL OR (SELECT tenant FROM postbus.outbox WHERE message_id = $2) = $7)
LIMIT 1;

-- name: traceback_value
SELECT left(coalesce(traceback, error), $1), octet_length(coalesce(traceback, error)) FROM postbus.dead_letters
WHERE (message_id, agent, key) = ($2, $3, $4) AND ($5::text IS NULL OR tenant = $5);

-- name: turn_value
SELECT left(text, $1), octet_length(text) FROM postbus.transcripts
WHERE task_id = $2 AND conversation = $3 AND position::text = $4
    AND ($5::text IS NULL OR (SELECT tenant FROM postbus._tasks WHERE task_id = $2) = $5)
LIMIT 1;
