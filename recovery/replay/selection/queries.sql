-- name: first_unknown_task
SELECT id FROM unnest($1::text[]) id WHERE NOT EXISTS (SELECT FROM postbus._tasks WHERE task_id = id) LIMIT 1;

-- name: with_descendants
SELECT array(SELECT s.task_id FROM unnest($1::text[]) id, postbus._subtree(id) s);

-- name: task_of_message
-- A dead letter may outlive its message.
SELECT task_id FROM postbus.outbox WHERE message_id = $1
UNION ALL SELECT task_id FROM postbus._deliveries WHERE message_id = $1 AND state = 'dead' LIMIT 1;

-- name: plan_for_each_call
-- The planner then drops the filters of find_deliveries that are null, and picks an index for the rest.
SET LOCAL plan_cache_mode = force_custom_plan;

-- name: find_deliveries
-- Dead letters or, with $1, unfinished deliveries that are not running. The rest are the fields of a Selection.
-- Each bound on the time of the last failure comes as an instant or as an age.
SELECT id, message_id, task_id, agent, key, type, after_end, stopping, l.ref, l.error
FROM postbus._deliveries d, postbus._listed(d.id) l
WHERE CASE WHEN $1 THEN state NOT IN ('dead', 'running') ELSE state = 'dead' END
    AND ($2::text[] IS NULL OR task_id = ANY ($2)) AND ($3::text IS NULL OR message_id = $3)
    AND ($4::bigint[] IS NULL OR id = ANY ($4)) AND ($5::text IS NULL OR agent = $5) AND ($6::text IS NULL OR key = $6)
    AND ($7::text IS NULL OR (
        SELECT strpos(error, $7) > 0 OR $7 ^@ (d.agent || ': ') AND (d.agent || ': ' || error) ^@ $7
        FROM postbus._last_failure(d.id)))
    AND ($8::timestamptz IS NULL AND $9::interval IS NULL
        OR (SELECT failed_at FROM postbus._last_failure(d.id)) >= coalesce($8, (SELECT postbus._clock() - $9)))
    AND ($10::timestamptz IS NULL AND $11::interval IS NULL
        OR (SELECT failed_at FROM postbus._last_failure(d.id)) <= coalesce($10, (SELECT postbus._clock() - $11)))
    AND (NOT $12 OR after_end OR stopping OR NOT EXISTS (
        SELECT FROM postbus._tasks t WHERE t.task_id = d.task_id AND t.halt IN ('cancelled', 'timed_out')))
ORDER BY id;

-- name: lock_deliveries
-- Locks those of the ids $2 that are still in the state that $1 means to find_deliveries.
SELECT id FROM postbus._deliveries
WHERE id = ANY ($2) AND CASE WHEN $1 THEN state NOT IN ('dead', 'running') ELSE state = 'dead' END
ORDER BY id FOR UPDATE;
