-- name: search_waits
-- How many open waits match the pattern $1 in what their cards show, and a page of them.
WITH found AS MATERIALIZED (
    SELECT position, delivery_id, step FROM postbus._open_waits w
    WHERE ($4::text IS NULL OR tenant = $4)
        AND ($1 = '' OR concat_ws(E'\n', task_id, agent, name, wait_id, prompt, details, CASE WHEN prompt IS NULL THEN (
            SELECT type || ' ' || left(payload, 200) FROM postbus.outbox WHERE message_id = w.message_id) END) ~ $1)
)
SELECT (SELECT count(*) FROM found) AS total, array_agg(delivery_id) AS delivery_ids, array_agg(step) AS steps
FROM (SELECT * FROM found ORDER BY position LIMIT $2 OFFSET $3) page;

-- name: first_waits_of_task
SELECT array_agg(delivery_id) AS delivery_ids, array_agg(step) AS steps
FROM (SELECT delivery_id, step FROM postbus._open_waits WHERE task_id = $1 ORDER BY position LIMIT $2) page;

-- name: describe_waits
-- Texts are cut after $3 characters. With the arrays in subqueries, one plan is kept.
SELECT postbus._wait_id(found.s) AS wait_id, w.task_id, w.agent, w.key, w.awaits AS name, w.question, w.schema,
    left(w.prompt, $3) AS prompt, length(w.prompt) AS prompt_length,
    left(w.details, $3) AS details, length(w.details) AS details_length,
    w.started_at AS asked_at, w.wake_at, d.message_id, d.type, nullif(d.tenant, '') AS tenant,
    (SELECT status FROM postbus.tasks WHERE task_id = w.task_id) AS status,
    (SELECT postbus._is_over(t, d.after_end, postbus._clock()) FROM postbus._tasks t WHERE task_id = w.task_id)
        AS is_over,
    (SELECT left(payload, 200) FROM postbus.outbox WHERE message_id = d.message_id) AS payload_preview,
    (SELECT length(left(payload, 201)) > 200 FROM postbus.outbox WHERE message_id = d.message_id) AS is_payload_cut,
    array(SELECT name FROM postbus._steps WHERE delivery_id = w.delivery_id AND kind || status = 'stepdone'
        ORDER BY position DESC LIMIT 3) AS steps_before,
    (SELECT postbus._shortened(value) || E'\n' || set_aside FROM postbus._signals
     WHERE task_id = w.task_id AND name = w.awaits AND set_aside IS NOT NULL AND taken_at >= w.started_at
     ORDER BY position DESC LIMIT 1) AS set_aside,
    postbus._earlier_answer(w.delivery_id, w.name) AS earlier_answer
FROM unnest((SELECT $1::bigint[]), (SELECT $2::text[])) c (delivery_id, name)
JOIN LATERAL (SELECT s FROM postbus._steps s WHERE delivery_id = c.delivery_id AND name = c.name OFFSET 0) found ON true,
    LATERAL (SELECT (found.s).*) w,
    LATERAL (SELECT message_id, type, after_end, tenant FROM postbus._deliveries WHERE id = c.delivery_id OFFSET 0) d
ORDER BY w.position;

-- name: whole_question
SELECT concat_ws(E'\n\n', prompt, details) FROM postbus._open_waits
WHERE task_id = $1 AND wait_id = $2 AND ($3::text IS NULL OR tenant = $3);

-- name: latest_records
-- With $1, only answers and signals. $2 is a pattern.
SELECT at, actor, action AS event, task_id, summary AS detail, place, is_signal FROM postbus._audit
WHERE (is_signal OR NOT $1) AND ($2 = '' OR concat_ws(E'\n', actor, action, task_id, searched) ~ $2)
ORDER BY at DESC, place DESC LIMIT $3 OFFSET $4;

-- name: latest_records_of_tenant
-- A record is its task's tenant's, so one with no task is for operators alone.
SELECT at, actor, action AS event, task_id, summary AS detail, place, is_signal FROM postbus._audit
WHERE (is_signal OR NOT $1) AND ($2 = '' OR concat_ws(E'\n', actor, action, task_id, searched) ~ $2)
    AND task_id IN (SELECT task_id FROM postbus._tasks WHERE tenant = $5)
ORDER BY at DESC, place DESC LIMIT $3 OFFSET $4;

-- name: whole_record
SELECT details FROM postbus._audit a WHERE at = $1 AND place = $2 AND is_signal = $3
    AND ($4::text IS NULL OR (SELECT tenant FROM postbus._tasks t WHERE t.task_id = a.task_id) = $4);
