-- name: plan_for_each_value
-- In a list's filter, a rare value and a common one need different plans.
SET LOCAL plan_cache_mode = force_custom_plan; SET LOCAL work_mem = '32MB';

-- name: last_position_before
-- Under a WITH clause, such as the mention of the revision, the planner would read the whole index for a max().
SELECT position FROM postbus.outbox WHERE position < $1 ORDER BY position DESC LIMIT 1;

-- name: position_of_tenant_before
-- That of the tenant $2's last message before $1, with $3 more passed over. With the tenant in a range and in the
-- order, only its index will do: with an equality, the planner may walk everyone's positions.
SELECT position FROM postbus.outbox WHERE tenant >= $2 AND (tenant, position) < ($2, $1) AND tenant <> ''
ORDER BY tenant DESC, position DESC OFFSET $3 LIMIT 1;

-- name: deliveries_of_message
-- $2 is the message's task, or null: unfinished deliveries have an index by task, and none by message.
SELECT agent, key, 'handled' AS status, attempts, reply, NULL AS error FROM postbus.inbox WHERE message_id = $1
UNION ALL
SELECT agent, key, 'dead', attempts, NULL, error FROM postbus.dead_letters WHERE message_id = $1
UNION ALL
SELECT agent, key, 'withdrawn', attempts, NULL, reason FROM postbus._withdrawn WHERE message_id = $1
UNION ALL
SELECT agent, key, status, attempts, NULL, NULL FROM postbus.pending WHERE message_id = $1 AND task_id = $2
UNION ALL
SELECT agent, key, status, attempts, NULL, NULL FROM postbus.pending
WHERE message_id = $1 AND task_id IS NULL AND $2 IS NULL
ORDER BY agent, key;

-- name: first_types_matching
-- The types that tasks began with, if they match the pattern $1. The scan hops through the index from type to type.
WITH RECURSIVE types AS (
    (SELECT type FROM postbus.outbox WHERE message_id ^@ 'postbus.start:' ORDER BY type LIMIT 1)
    UNION ALL
    SELECT m.type FROM types t, LATERAL (
        SELECT type FROM postbus.outbox WHERE message_id ^@ 'postbus.start:' AND type > t.type ORDER BY type LIMIT 1) m
)
SELECT array(SELECT type FROM types WHERE type ~ $1);

-- name: describe_tasks
-- $1 are task ids. A result of more than $2 bytes is left out, and any other is cut to $3 characters; a null sets no
-- limit. The result is the stored text, which keeps its order of keys. The view works a status out task by task, and
-- OFFSET 0 has it asked about these tasks alone.
SELECT v.task_id, v.status, (SELECT type FROM postbus.outbox WHERE message_id = 'postbus.start:' || v.task_id) AS type,
    CASE WHEN octet_length(t.result) > $2 THEN NULL ELSE coalesce(left(t.result, $3), t.result) END AS result,
    octet_length(t.result) AS result_bytes, v.error, v.created_at, v.finished_at, v.deadline, v.tokens, v.cost,
    v.unpriced_model, v.parent_id, (
        SELECT CASE WHEN octet_length(value) > $2 THEN NULL ELSE coalesce(left(value, $3), value) END
        FROM postbus._progress WHERE task_id = c.task_id) AS progress, v.tenant
FROM unnest($1::text[]) c (task_id), LATERAL (SELECT * FROM postbus.tasks WHERE task_id = c.task_id OFFSET 0) v,
    LATERAL (SELECT result FROM postbus._tasks WHERE task_id = c.task_id OFFSET 0) t
ORDER BY v.created_at DESC, v.task_id DESC;

-- name: open_tasks_of_tenant
-- The ids of those with the status $2, or null if the tenant $1 has $3 open tasks or more. The range and the order
-- keep the planner to the tenant's index.
WITH own AS (
    SELECT task_id FROM postbus._tasks WHERE tenant BETWEEN $1 AND $1 AND tenant <> '' AND outcome IS NULL
    ORDER BY tenant DESC, created_at DESC LIMIT $3
)
SELECT CASE WHEN (SELECT count(*) FROM own) < $3 THEN array(
    SELECT task_id FROM own WHERE (SELECT status FROM postbus.tasks v WHERE v.task_id = own.task_id) = $2) END;

-- name: number_task_events
-- $2 is the tenant to which the task must belong, or null.
-- The statement's snapshot is older than the function's, so all that led to the task's end is numbered.
SELECT status IN ('completed', 'failed', 'cancelled', 'timed_out') AND NOT postbus._is_still_ending(t) AS has_ended,
    postbus._number_task_events(task_id) AS last_number
FROM postbus.tasks JOIN postbus._tasks t USING (task_id) WHERE task_id = $1 AND t.tenant = coalesce($2, t.tenant);

-- name: task_events_between
SELECT number, kind, data FROM postbus._task_events WHERE task_id = $1 AND number > $2 AND number <= $3 ORDER BY number;

-- name: new_chunks
-- The status of task $1, its cursors, and its chunks beyond the cursors $2, which are {delivery id: position}.
-- The status is null unless the task is the tenant $3's, or that is null.
-- All come from one snapshot: a handler's chunks are written before it commits, so an ended task has no more to come.
-- Only a delivery's own chunks commit in the order of their positions, so each delivery has its own cursor.
-- The scan hops through the index from one delivery's last chunk to the next's, and reads only what is new.
WITH RECURSIVE ends AS (
    (SELECT delivery_id, position FROM postbus._chunks WHERE task_id = $1
     ORDER BY delivery_id DESC, position DESC LIMIT 1)
    UNION ALL
    SELECT c.* FROM ends e, LATERAL (
        SELECT delivery_id, position FROM postbus._chunks WHERE task_id = $1 AND delivery_id < e.delivery_id
        ORDER BY delivery_id DESC, position DESC LIMIT 1) c
), fresh AS (
    SELECT c.*, ARRAY[run, restarts] = max(ARRAY[run, restarts]) OVER (PARTITION BY c.delivery_id, name) AS is_current
    FROM ends e, LATERAL (
        SELECT * FROM postbus._chunks WHERE task_id = $1 AND delivery_id = e.delivery_id
            AND position > coalesce(($2::jsonb ->> e.delivery_id::text)::bigint, 0) AND position <= e.position
        OFFSET 0) c
)
SELECT (SELECT status FROM postbus.tasks WHERE task_id = $1 AND ($3::text IS NULL OR tenant = $3)),
    (SELECT coalesce(jsonb_object_agg(delivery_id, position), '{}') FROM ends),
    array(SELECT ROW(delivery_id, message_id, agent, key, name, run, restarts, text) FROM fresh
        WHERE is_current ORDER BY position);
