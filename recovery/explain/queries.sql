-- Why a task has not completed. $1 is its id, unless a comment says otherwise.

-- name: use_indexes
-- Where most tasks have one parent, the statistics would have the table read for the children of each task.
SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off;

-- name: task
SELECT task_id, v.status, t.outcome, t.error, t.deadline, t.finished_at, t.paused_by_hand, t.over_budget,
    t.max_messages, t.max_tokens, t.max_cost, t.spent_messages, t.spent_tokens, t.spent_cost,
    t.forgiven_messages, t.forgiven_tokens, t.forgiven_cost, t.lacks_price, t.unpriced_model, t.loop_found,
    t.tenant, t.parent_id, t.halt, t.halted_by, t.ending, postbus._ending_ancestor(t.ancestors) AS ending_ancestor,
    now, t.deadline <= now AS is_overdue, postbus._is_overdue(t, now) AND t.halt IS NULL AS awaits_time_out,
    postbus._is_paused(t) AS is_paused, postbus._is_undone(t) AS is_undone, postbus._is_final(t) AS is_final,
    t.outcome IS NOT NULL AND postbus._has_outstanding($1) AS has_outstanding,
    EXISTS (SELECT FROM postbus._open_child($1)) AS has_open_child,
    EXISTS (SELECT FROM postbus._deliveries WHERE task_id = $1) AS has_deliveries,
    EXISTS (SELECT FROM postbus._deliveries WHERE task_id = $1 AND stopping AND state <> 'dead') AS is_cleaning_up
FROM postbus._tasks t JOIN postbus.tasks v USING (task_id), postbus._clock() now WHERE task_id = $1;

-- name: holding_ancestors
SELECT task_id FROM postbus._tasks a
WHERE task_id = ANY ((SELECT ancestors FROM postbus._tasks WHERE task_id = $1)::text[])
    AND (postbus._pauses(a) OR postbus._is_overdue(a, postbus._clock()))
ORDER BY cardinality(ancestors) NULLS FIRST;

-- name: undos
-- In the order in which they go out.
SELECT step, type, status, message_id, published_at,
    (SELECT postbus._shortened(message ->> 'payload') FROM postbus._undos WHERE id = position) AS payload_preview
FROM postbus.undos WHERE task_id = $1 ORDER BY position DESC;

-- name: undos_of_completed
-- The descendants that completed and have undo messages which no halt publishes.
SELECT array(SELECT s.task_id FROM postbus._subtree($1) s WHERE s.task_id <> $1 AND (
    SELECT true FROM postbus._undos u JOIN postbus._tasks t USING (task_id)
    WHERE u.task_id = s.task_id AND t.outcome = 'completed' AND u.published_at IS NULL
        AND (t.halt IS NULL OR NOT postbus._would_undo(t, u)) LIMIT 1) ORDER BY 1 LIMIT $2);

-- name: ending_children
SELECT array(SELECT task_id FROM postbus._tasks WHERE parent_id = $1 AND ending IS NOT NULL LIMIT $2);

-- name: children
-- Their counts by status, and the ids of $3 of them after the first $4. $2 is the status of those, or null for any.
WITH child AS MATERIALIZED (
    SELECT task_id, status, (SELECT created_at FROM postbus._tasks t WHERE t.task_id = s.task_id),
        array_position('{failed,stalled,paused,running,waiting,timed_out,cancelled,completed}', status) AS rank
    FROM postbus._statuses_of(array(SELECT task_id FROM postbus._tasks WHERE parent_id = $1)) s
)
SELECT (SELECT coalesce(json_object_agg(status, count ORDER BY rank), '{}')
        FROM (SELECT status, rank, count(*) FROM child GROUP BY status, rank) counts),
    array(SELECT task_id FROM child WHERE status = coalesce($2, status)
        ORDER BY rank, created_at, length(task_id), task_id LIMIT $3 OFFSET $4);

-- name: describe_children
-- $1 are their ids.
SELECT v.task_id, v.status, (SELECT type FROM postbus.outbox WHERE message_id = 'postbus.start:' || id) AS type,
    v.created_at, v.finished_at, v.tokens, v.cost, postbus._shortened(v.error) AS error,
    (SELECT postbus._shortened(value) FROM postbus._progress WHERE task_id = id) AS progress_preview
FROM unnest($1::text[]) WITH ORDINALITY c (id, place), LATERAL (SELECT * FROM postbus.tasks WHERE task_id = id OFFSET 0) v
ORDER BY place;

-- name: joins
-- $2 is how many of the pending tasks are named. A join takes one for ended that has only dead letters left.
SELECT j.delivery_id, j.name, cardinality(j.task_ids) AS total, j.at_least, m.*
FROM postbus._steps s JOIN postbus._joins j USING (delivery_id, name) LEFT JOIN LATERAL (
    WITH member AS MATERIALIZED (
        SELECT *, array_position('{stalled,paused,running,waiting}', status) AS rank FROM postbus._statuses_of(j.task_ids)
    )
    SELECT (SELECT json_object_agg(status, count ORDER BY rank, status)
            FROM (SELECT status, rank, count(*) FROM member GROUP BY status, rank) counts) AS counts,
        (SELECT count(rank) FROM member) AS pending_count,
        array(SELECT task_id FROM member WHERE rank IS NOT NULL ORDER BY rank, length(task_id), task_id LIMIT $2) AS pending
    WHERE s.status = 'waiting' AND EXISTS (SELECT FROM postbus._deliveries WHERE id = s.delivery_id) OFFSET 0
) m ON true
WHERE s.task_id = $1 AND s.kind = 'join';

-- name: sorts_below
-- Sorts the task's descendants, and the tasks that joins among them wait for, by the gravest thing that holds each up.
-- It gives one task of each of the first $2 sorts. One that only waits for others has none.
WITH RECURSIVE below (id) AS (
    SELECT $1::text COLLATE "C"
    UNION
    SELECT unnest(array(SELECT task_id FROM postbus._tasks WHERE parent_id = below.id) || array(
        SELECT unnest(array(SELECT task_id FROM postbus._awaited WHERE delivery_id = d.id))
        FROM postbus._deliveries d WHERE d.task_id = below.id AND runs > 0))
    FROM below
), hosts AS MATERIALIZED (
    SELECT handles FROM postbus._live_workers
), sorted AS (
    SELECT id, s.* FROM below, LATERAL (SELECT t, postbus._is_paused(t) AS is_paused FROM postbus._tasks t
        WHERE task_id = id OFFSET 0) own, LATERAL (
        SELECT CASE WHEN state = 'dead' THEN CASE WHEN stopping OR after_end THEN 0 ELSE 2 END
            WHEN is_paused AND NOT stopping AND state <> 'running' THEN 8
            WHEN NOT EXISTS (SELECT FROM hosts WHERE handles -> d.agent ?| ARRAY[d.type, '*']) THEN 5
            WHEN w.kind = 'signal' THEN 6 WHEN w.kind = 'join' THEN NULL ELSE 7 END AS rank,
            concat_ws(' ', agent, type, stopping, CASE state
                WHEN 'dead' THEN (SELECT split_part(error, ':', 1) FROM postbus._last_failure(d.id))
                ELSE coalesce(w.kind, state) END) AS sort
        FROM postbus._deliveries d, LATERAL (
            SELECT max(kind) AS kind FROM postbus._steps WHERE delivery_id = d.id AND status || '' = 'waiting') w
        WHERE d.task_id = below.id
        UNION ALL
        SELECT 1, type FROM postbus.undos WHERE (t).ending = 'undoing' AND task_id = below.id AND status = 'unrouted'
        UNION ALL
        SELECT 3, concat((t).paused_by_hand, (t).over_budget, (t).lacks_price, (t).loop_found)
        WHERE CASE WHEN postbus._pauses(t) THEN (t).outcome IS NULL OR postbus._has_outstanding(below.id) END
        UNION ALL
        SELECT 4, (SELECT concat(type, (SELECT true FROM postbus._unrouted WHERE message_id = m.message_id))
            FROM postbus.outbox m WHERE message_id = 'postbus.start:' || below.id)
        WHERE (t).outcome IS NULL AND NOT is_paused AND NOT EXISTS (SELECT FROM postbus._open_child(below.id))
            AND (SELECT true FROM postbus._deliveries WHERE task_id = below.id LIMIT 1) IS NULL
        ORDER BY 1, 2 LIMIT 1
    ) s WHERE id <> $1
)
SELECT task_id, count, (SELECT ancestors FROM postbus._tasks t WHERE t.task_id = sorts.task_id) FROM (
    SELECT rank, min(id) AS task_id, count(*) FROM sorted WHERE rank IS NOT NULL GROUP BY rank, sort
    ORDER BY rank, count DESC, task_id LIMIT $2
) sorts ORDER BY rank, count DESC, task_id;

-- name: has_handled_start_without_recipient
SELECT true FROM postbus.outbox m JOIN postbus.inbox USING (message_id)
WHERE message_id = 'postbus.start:' || $1 AND m.recipient IS NULL LIMIT 1;

-- name: first_message
-- With the payload of its latest correction.
WITH RECURSIVE first AS (
    SELECT * FROM postbus.outbox WHERE task_id = $1 ORDER BY position LIMIT 1
), versions AS (
    SELECT message_id FROM first
    UNION SELECT substr(reason, length('replaced by ') + 1) COLLATE "C"
    FROM versions JOIN postbus._withdrawn USING (message_id) WHERE starts_with(reason, 'replaced by ')
)
SELECT type, topic, key, recipient, (
    SELECT postbus._payload_argument(payload) FROM versions JOIN postbus.outbox USING (message_id)
    ORDER BY position DESC LIMIT 1) AS payload
FROM first;

-- name: unsafe_steps_begun
-- In the task and its descendants: their names, and whether one is running.
WITH tree AS MATERIALIZED (SELECT array(SELECT task_id FROM postbus._subtree($1)) AS ids)
SELECT array(SELECT name FROM postbus._all_steps WHERE task_id = ANY (ids) AND once
        GROUP BY name ORDER BY min(position) LIMIT 11),
    EXISTS (SELECT FROM postbus._step_statuses WHERE task_id = ANY (ids) AND shown_status = 'running')
FROM tree;

-- name: finished_steps
-- Those of the job itself in the task and its descendants, each with whether its undo has been handled. A step within
-- one that has finished counts as part of that.
WITH step AS MATERIALIZED (
    SELECT s.delivery_id, s.name, s.within, s.position, s.site, EXISTS (
        SELECT FROM postbus._undos u WHERE (u.delivery_id, u.name) = (s.delivery_id, s.name) AND u.dropped_step IS NULL
            AND (SELECT status FROM postbus.undos WHERE task_id = u.task_id AND position = u.id) = 'done') AS is_undone
    FROM postbus._subtree($1) t, LATERAL (
        SELECT * FROM postbus._steps s WHERE s.task_id = t.task_id AND kind = 'step' AND status = 'done'
            AND name !~ '^(cancel|replay):|^join:standing$' OFFSET 0) s
    WHERE (SELECT after_end FROM postbus.outbox WHERE message_id = s.message_id) IS NOT TRUE
)
SELECT delivery_id, name, site, is_undone FROM step s
WHERE NOT EXISTS (SELECT FROM step o WHERE (o.delivery_id, o.name) = (s.delivery_id, s.within)) ORDER BY position;

-- name: has_running_handler
SELECT EXISTS (SELECT FROM postbus._subtree($1) t WHERE (
    SELECT true FROM postbus._deliveries WHERE task_id = t.task_id AND state || '' = 'running' AND NOT after_end LIMIT 1));

-- name: stored_undos
-- Those that a cancel of the task would publish, if it is open.
SELECT u.delivery_id, u.name FROM postbus._subtree($1) s, LATERAL (
    SELECT u.* FROM postbus._tasks t JOIN postbus._undos u USING (task_id)
    WHERE t.task_id = s.task_id AND t.outcome IS NULL AND u.published_at IS NULL OFFSET 0) u
WHERE (SELECT outcome IS NULL FROM postbus._tasks WHERE task_id = $1) ORDER BY u.id;

-- name: has_outstanding
SELECT postbus._has_outstanding($1);

-- name: states_of_task
SELECT s.agent, s.key, left(s.state, 2001) AS state, a.types, i.handled_at
FROM (SELECT agent, tenant, key, max(handled_at) AS handled_at FROM postbus.inbox WHERE task_id = $1 GROUP BY 1, 2, 3) i
JOIN postbus._states s USING (agent, tenant, key) JOIN postbus._agents a ON a.name = s.agent
ORDER BY a.per = 'task' DESC, i.handled_at DESC;

-- name: count_discarded
SELECT count(*) FROM postbus._withdrawn WHERE task_id = $1 AND reason = 'discarded';

-- name: dead_letters
-- Those of the task $1, or the one with the id $2. A clean-up, and what follows a halt, runs in the ended task.
SELECT id, message_id, task_id, agent, d.key, type, attempts, held, stopping, after_end OR stopping AS runs_alone,
    coalesce((SELECT error FROM postbus._last_failure(d.id)), '') AS error,
    array(SELECT name FROM postbus._unsettled_steps(d.id) ORDER BY position) AS unknown,
    array(SELECT name FROM postbus._steps s WHERE delivery_id = d.id AND postbus._may_correct(s) ORDER BY position)
        AS correctable,
    array(SELECT ROW(name, ref) FROM postbus._steps_to_settle(d.id)) AS step_refs,
    f.name AS stored_failure, f.status = 'timed_out' AS is_time_out, t.halt = 'timed_out' AS has_timed_out,
    (SELECT a.task_id FROM postbus._tasks a WHERE t.halt = 'timed_out' AND a.task_id = t.halted_by
        AND a.task_id <> t.task_id AND NOT postbus._is_final(a)) AS reopens_with,
    t.deadline <= (SELECT postbus._clock()) AND (t.outcome IS DISTINCT FROM 'completed' OR t.halt IS NOT NULL) AS is_late
FROM postbus._deliveries d LEFT JOIN postbus._tasks t USING (task_id)
LEFT JOIN LATERAL postbus._stored_failure(d.id) f ON true
WHERE (d.task_id = $1 OR id = $2) AND state = 'dead' ORDER BY id;

-- name: dead_in_tasks
-- $1 is their ids.
SELECT id FROM postbus._deliveries WHERE task_id = ANY ($1) AND state = 'dead' AND NOT after_end ORDER BY id;

-- name: unknown_in_withdrawn
-- Also in the deliveries that an ended task has yet to withdraw. Where nothing will run again, no step stands in the
-- way of anything, so those count too whose error the handler caught.
SELECT d.message_id, d.agent, d.key, d.reason, s.name, s.ref FROM (
    SELECT delivery_id AS id, message_id, agent, key, reason FROM postbus._withdrawn
    WHERE task_id = $1 AND NOT starts_with(reason, 'replaced by ')
    UNION ALL
    SELECT id, message_id, agent, d.key, halt FROM postbus._deliveries d JOIN postbus._tasks t USING (task_id)
    WHERE task_id = $1 AND state NOT IN ('running', 'dead') AND postbus._is_halted(t, after_end)
) d, postbus._steps_to_settle(d.id) s
WHERE s.status = 'started' AND (d.reason <> 'timed_out' OR s.name IN (SELECT name FROM postbus._unsettled_steps(d.id)))
ORDER BY s.place;

-- name: unsafe_under_way
-- The steps that are unsafe to repeat, and that the halted task's running handlers are in.
SELECT array(SELECT name FROM postbus._steps WHERE status = 'started' AND raised IS NULL AND delivery_id = ANY (array(
    SELECT id FROM postbus._deliveries d WHERE task_id = $1 AND state || '' = 'running'
        AND EXISTS (SELECT FROM postbus._halted($1, d.after_end)))) ORDER BY position);

-- name: steps_not_done
-- Those that settle can still correct.
SELECT d.message_id, d.agent, d.key, s.name, s.actor, s.ref FROM (
    SELECT delivery_id AS id, message_id, agent, key FROM postbus._withdrawn
    WHERE task_id = $1 AND NOT starts_with(reason, 'replaced by ')
    UNION ALL SELECT id, message_id, agent, key FROM postbus._deliveries WHERE task_id = $1 AND state <> 'running'
) d, postbus._steps_to_settle(d.id) s
WHERE d.id = ANY (array(SELECT delivery_id FROM postbus._steps_not_done WHERE task_id = $1)) AND s.status = 'not done'
ORDER BY s.place;

-- name: beyond_replay
-- Those of the dead letters $1 that the end of their task has stopped, where it cannot be reopened by itself.
SELECT unnest(ids) FROM (
    SELECT task_id, array_agg(id) AS ids FROM postbus._deliveries d WHERE id = ANY ($1) AND NOT stopping
        AND (NOT after_end OR (SELECT halts_all FROM postbus._tasks t WHERE t.task_id = d.task_id))
    GROUP BY task_id
) g WHERE (SELECT postbus._is_final(t) FROM postbus._tasks t WHERE t.task_id = g.task_id);

-- name: causes_of_dead_letters
-- What decides their remedies. $1 is their ids.
SELECT d.id, coalesce((SELECT error FROM postbus._last_failure(d.id)), '') AS error,
    EXISTS (SELECT FROM postbus._unsettled_steps(d.id)) AS unknown,
    f.name AS stored_failure, f.status = 'timed_out' AS is_time_out
FROM unnest($1::bigint[]) d (id) LEFT JOIN LATERAL postbus._stored_failure(d.id) f ON true;

-- name: drops
SELECT what, m.type, reason, array_agg(DISTINCT agent) AS agents, count(DISTINCT message_id) AS count,
    min(message_id) AS message_id
FROM (
    SELECT 'message' AS what, message_id, agent, reason FROM postbus._withdrawn
    WHERE task_id = $1 AND starts_with(reason, 'dropped by ')
    UNION ALL
    SELECT 'reply', message_id, agent, reply_dropped FROM postbus.inbox WHERE task_id = $1 AND reply_dropped IS NOT NULL
) drops JOIN postbus.outbox m USING (message_id)
GROUP BY what, m.type, reason ORDER BY min(m.position);

-- name: unrouted_groups
-- The unrouted messages of task $1, or among the ids $2. copy_id is for a suggested copy: sending that twice is
-- harmless, and once it exists the task's original needs no mention. With $2 in a subquery, one plan is kept.
SELECT DISTINCT ON (m.type, m.topic, m.recipient) m.message_id, m.type, m.topic, m.recipient, m.key, m.sender,
    m.wants_reply, m.after_end, postbus._payload_argument(m.payload) AS payload, copy_id,
    count(*) OVER (PARTITION BY m.type, m.topic, m.recipient)
FROM postbus._unrouted JOIN (
    SELECT * FROM postbus.outbox WHERE task_id = $1
    UNION ALL SELECT * FROM postbus.outbox WHERE message_id = ANY ((SELECT $2::text[])::text[])
) m USING (message_id), concat('resent:', m.position) copy_id
WHERE $1 IS NULL OR (SELECT true FROM postbus.outbox WHERE message_id = copy_id) IS NULL
ORDER BY m.type, m.topic, m.recipient, m.position;

-- name: agents
SELECT name, types FROM postbus._agents;

-- name: subscriptions
SELECT DISTINCT topic, type, agent FROM postbus._subscribers WHERE topic <> '*';

-- name: pending_deliveries
-- $2 is the present. It leaves out what a halt is about to withdraw.
SELECT id, message_id, agent, key, type, state, stopping, worker, attempts, runs, resumes, started_at,
    run_at <= $2 AS is_due,
    (SELECT postbus._is_over(t, d.after_end, $2) FROM postbus._tasks t WHERE t.task_id = $1) AS is_over,
    (SELECT halt IS NOT NULL FROM postbus._tasks WHERE task_id = $1) AS is_halted,
    nullif(run_at, 'infinity') AS run_at, (SELECT error FROM postbus._last_failure(d.id) WHERE runs > 0) AS error
FROM postbus._deliveries d
WHERE task_id = $1 AND state <> 'dead' AND (stopping OR NOT EXISTS (SELECT FROM postbus._halted($1, after_end)))
ORDER BY d.run_at, id;

-- name: waits
SELECT s.delivery_id, s.name, s.kind, s.awaits, s.wake_at, s.started_at, m.recipient, m.type, s.error,
    CASE WHEN s.kind = 'sleep' AND s.subject = 'retry' THEN s.within END AS retried_step,
    s.kind = 'signal' AND (postbus._next_signal(s)).signal_id IS NOT NULL AS has_signal,
    postbus._wait_id(s) AS wait_id, s.question, s.schema, left(s.prompt, 2001) AS prompt, left(s.details, 2001) AS details,
    CASE WHEN s.prompt IS NOT NULL THEN postbus._earlier_answer(s.delivery_id, s.name) END AS earlier_answer
FROM postbus._steps s LEFT JOIN postbus.outbox m ON s.kind = 'ask' AND m.message_id = s.awaits
WHERE s.task_id = $1 AND s.status = 'waiting' ORDER BY s.wake_at, s.position;

-- name: mailbox_heads
SELECT h.id, h.message_id, h.task_id, h.agent, h.key, h.type, h.state, h.held
FROM (
    SELECT DISTINCT agent, tenant, key FROM postbus._deliveries
    WHERE task_id = $1 AND mailbox IS NOT NULL AND state <> 'dead'
) m, postbus._mailbox_head(m.agent, m.tenant, m.key, $2) head JOIN postbus._deliveries h USING (id);

-- name: hosted_types
SELECT w.worker AS name, h.agent, h.type FROM postbus._live_workers w
LEFT JOIN LATERAL (SELECT agent, jsonb_array_elements_text(types) AS type FROM jsonb_each(w.handles) e (agent, types)) h
    ON true;

-- name: agent_limits
-- Each agent's own, and those for the tenant of the task $2, which have a prefix. $1 is the present.
SELECT name, '' AS prefix, concurrency, rate_count, rate_period,
    (SELECT count(*) FROM postbus._deliveries WHERE agent = a.name AND state = 'running') AS running,
    (SELECT coalesce(sum(count), 0) FROM postbus._starts WHERE agent = a.name AND at + a.rate_period > $1) AS started,
    (SELECT min(at) FROM postbus._starts WHERE agent = a.name AND at + a.rate_period > $1) + a.rate_period AS again_at
FROM postbus._agents a WHERE concurrency IS NOT NULL OR rate_count IS NOT NULL
UNION ALL
SELECT name, 'tenant_', tenant_concurrency, tenant_rate_count, tenant_rate_period,
    (SELECT count(*) FROM postbus._deliveries WHERE agent = a.name AND state = 'running' AND tenant = t.tenant),
    s.started, s.oldest + tenant_rate_period
FROM postbus._agents a, postbus._tasks t, LATERAL (
    SELECT coalesce(sum(count), 0) AS started, min(at) AS oldest FROM postbus._tenant_starts
    WHERE agent = a.name AND tenant = t.tenant AND at + a.tenant_rate_period > $1) s
WHERE t.task_id = $2 AND t.tenant <> '' AND (tenant_concurrency IS NOT NULL OR tenant_rate_count IS NOT NULL)
ORDER BY 2 DESC;

-- name: untaken_signals
SELECT DISTINCT name FROM postbus._signals WHERE task_id = $1 AND taken_at IS NULL AND wait_id IS NULL
ORDER BY name LIMIT 10;

-- name: signals_set_aside
-- The latest three of each name.
SELECT name, value, set_aside, taken_at FROM (
    SELECT name, postbus._shortened(value) AS value, set_aside, taken_at, position,
        row_number() OVER (PARTITION BY name ORDER BY position DESC) AS age
    FROM postbus._signals WHERE task_id = $1 AND set_aside IS NOT NULL
) g WHERE age <= 3 ORDER BY position;

-- What happened in the task $1.

-- name: history_task
SELECT task_id, status, (SELECT postbus._shortened(result) FROM postbus._tasks WHERE task_id = $1) AS result_preview,
    error, created_at, finished_at, deadline, tokens, cost, unpriced_model, parent_id, tenant, own.*,
    (SELECT value FROM postbus._progress WHERE task_id = $1) AS progress,
    (SELECT postbus._shortened(value) FROM postbus._progress WHERE task_id = $1) AS progress_preview
FROM postbus.tasks, LATERAL (
    SELECT coalesce(sum(u.tokens), 0)::bigint AS own_tokens, coalesce(sum(u.cost), 0) AS own_cost
    FROM postbus._usage u WHERE u.task_id = $1
) own WHERE task_id = $1;

-- name: history_messages
SELECT message_id, type, topic, key, recipient, sender, sender_key, caused_by, published_at,
    postbus._shortened(payload) AS payload_preview,
    EXISTS (SELECT FROM postbus._unrouted u WHERE u.message_id = m.message_id) AS unrouted
FROM postbus.outbox m WHERE task_id = $1 ORDER BY position;

-- name: history_deliveries
-- A null status is in history_pending.
SELECT delivery_id, message_id, agent, key, 'handled' AS status, attempts, started_at, handled_at AS ended_at,
    worker, NULL AS reason
FROM postbus.inbox WHERE task_id = $1
UNION ALL
SELECT id, message_id, agent, key, CASE state WHEN 'dead' THEN 'dead' END, attempts, started_at, NULL, worker, NULL
FROM postbus._deliveries WHERE task_id = $1
UNION ALL
SELECT delivery_id, message_id, agent, key, 'withdrawn', attempts, started_at, withdrawn_at, NULL, reason
FROM postbus._withdrawn WHERE task_id = $1
ORDER BY delivery_id;

-- name: history_pending
SELECT message_id, agent, key, status, run_at FROM postbus.pending WHERE task_id = $1;

-- name: history_steps
SELECT delivery_id, name, shown_kind AS kind, shown_status AS status, postbus._shortened(result) AS result_preview,
    error, started_at, finished_at, wake_at, within, run_started_at,
    CASE WHEN once THEN (SELECT ref FROM postbus._steps_to_settle(v.delivery_id) s WHERE s.name = v.name) END AS ref
FROM postbus._step_statuses v WHERE task_id = $1 ORDER BY position;

-- name: history_failures
SELECT delivery_id, message_id, attempt, crashed, error, traceback, worker, started_at, failed_at
FROM postbus._failures WHERE task_id = $1 ORDER BY id;

-- name: history_log
SELECT at, actor, action AS event, summary AS detail FROM postbus._audit WHERE task_id = $1 ORDER BY at, place;

-- Following the outbox. Where a statement filters, $1 to $6 are the fields of a Filter.

-- name: last_position
SELECT coalesce((SELECT max(position) FROM postbus.outbox), 0), pg_is_in_recovery();

-- name: gaps_after
SELECT previous + 1, position - 1 FROM (
    SELECT position, lag(position, 1, $1) OVER (ORDER BY position) AS previous FROM postbus.outbox WHERE position > $1
) pairs WHERE position > previous + 1 ORDER BY position;

-- name: last_messages
SELECT position FROM postbus.outbox m
WHERE postbus._passes_filter(m, $1, $2, $3, $4, $5, $6) AND position > $7 ORDER BY position DESC LIMIT $8;

-- name: last_messages_of_tenant
-- The first half has the planner go by the tenant's index.
SELECT position FROM postbus.outbox m
WHERE tenant = $6 AND tenant <> '' AND postbus._passes_filter(m, $1, $2, $3, $4, $5, $6) ORDER BY position DESC LIMIT $7;

-- name: last_messages_of_task
-- The + 0 makes the planner go by the task's index, and not backwards through the whole outbox.
SELECT position FROM postbus.outbox m
WHERE task_id = $1 AND postbus._passes_filter(m, $1, $2, $3, $4, $5, $6) ORDER BY position + 0 DESC LIMIT $7;

-- name: messages_in_gaps
-- The first $9 positions in the ranges from $7 to $8. A message that does not match still fills its place in a gap.
SELECT found.* FROM unnest($7::bigint[], $8::bigint[]) gap (first, last), LATERAL (
    SELECT position, postbus._passes_filter(m, $1, $2, $3, $4, $5, $6) AS matches FROM postbus.outbox m
    WHERE position BETWEEN first AND last ORDER BY position LIMIT $9
) found ORDER BY position LIMIT $9;

-- name: outbox_writers
-- A transaction changes its name here when it is prepared, so prepared ones count as one that is always suspected.
SELECT CASE WHEN pid IS NULL THEN 'prepared' ELSE virtualtransaction END FROM pg_locks
WHERE relation = 'postbus.outbox'::regclass AND mode = 'RowExclusiveLock'
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database());

-- name: messages_at
-- The messages at the positions $1, in that order, with their payloads cut to $2 characters unless that is null.
SELECT m.* FROM unnest($1::bigint[]) WITH ORDINALITY wanted (at, place), LATERAL (
    SELECT message_id, task_id, topic, key, type, sender, recipient, caused_by, published_at, nullif(tenant, '') AS tenant,
        coalesce(left(payload, $2), payload) AS payload
    FROM postbus.outbox WHERE position = at LIMIT 1
) m ORDER BY place;
