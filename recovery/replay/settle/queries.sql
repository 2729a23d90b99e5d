-- Unless a comment or the statement says otherwise, $1 is the delivery's id and $2 the step's name.

-- name: lock_tasks
SELECT FROM postbus._tasks WHERE task_id = ANY ($1) ORDER BY task_id FOR UPDATE;

-- name: steps_to_settle
-- After a corrected payload, the step knows the old message and its delivery the new one. $1 may be either.
SELECT d.*, s.* FROM (
    SELECT id, message_id, task_id, agent, key, NULL AS withdrawn FROM postbus._deliveries
    UNION ALL
    SELECT delivery_id, message_id, task_id, agent, key, reason FROM postbus._withdrawn
    WHERE NOT starts_with(reason, 'replaced by ')
) d, LATERAL (SELECT * FROM postbus._steps_to_settle(d.id) OFFSET 0) s
WHERE (d.message_id = $1 OR d.id = ANY (array(SELECT delivery_id FROM postbus._withdrawn WHERE message_id = $1)))
    AND d.agent = coalesce($2, d.agent) AND d.key = coalesce($3, d.key)
ORDER BY s.place;

-- name: started_steps_of_delivery
SELECT name, ref FROM postbus._steps_to_settle($1)
WHERE name IN (SELECT name FROM postbus._steps WHERE delivery_id = $1 AND status = 'started' AND raised IS NULL)
ORDER BY place;

-- name: lock_delivery
SELECT state, worker FROM postbus._deliveries WHERE id = $1 FOR UPDATE;

-- name: forget_stored_error
-- If the handler met an error in place of the step $2 and went on, the steps around it that failed with it go. What
-- the handler began since stays, but loses its place: with the step settled, the handler takes another path.
WITH RECURSIVE failed AS (
    SELECT name, within, position, CASE WHEN raised IS NOT NULL THEN seen END AS seen FROM postbus._steps
    WHERE delivery_id = $1 AND name = $2 AND status = 'started'
    UNION
    SELECT s.name, s.within, s.position, s.seen FROM postbus._steps s JOIN failed f ON s.name = f.within
    WHERE s.delivery_id = $1 AND s.status = 'failed'
), gone AS (
    DELETE FROM postbus._steps WHERE delivery_id = $1 AND name <> $2 AND name IN (SELECT name FROM failed)
)
UPDATE postbus._steps s SET follows = NULL, fork = NULL
FROM (SELECT seen, position FROM failed WHERE seen IS NOT NULL ORDER BY seen LIMIT 1) error
WHERE s.delivery_id = $1 AND s.name NOT IN (SELECT name FROM failed)
    AND coalesce(s.seen > error.seen, s.position > error.position);

-- name: store_result
-- $4 is who gave it. A corrected result keeps its place in the order.
UPDATE postbus._steps SET status = 'done', result = $3, actor = $4, raised = NULL, error = NULL,
    finished_at = CASE status WHEN 'done' THEN finished_at ELSE postbus._clock() END,
    seen = CASE status WHEN 'done' THEN seen
        ELSE (SELECT coalesce(max(seen), 0) + 1 FROM postbus._steps WHERE delivery_id = $1) END
WHERE delivery_id = $1 AND name = $2;

-- name: forget_not_done
DELETE FROM postbus._steps_not_done WHERE delivery_id = $1 AND name = $2;

-- name: mark_not_done
-- $3 is who said so.
UPDATE postbus._steps SET status = 'not done', actor = $3, finished_at = postbus._clock(), raised = NULL, error = NULL
WHERE delivery_id = $1 AND name = $2;

-- name: set_step_aside
WITH gone AS (DELETE FROM postbus._steps WHERE delivery_id = $1 AND name = $2 RETURNING *)
INSERT INTO postbus._steps_not_done SELECT * FROM gone;

-- name: bring_step_back
WITH back AS (DELETE FROM postbus._steps_not_done WHERE delivery_id = $1 AND name = $2 RETURNING *)
INSERT INTO postbus._steps OVERRIDING SYSTEM VALUE SELECT * FROM back;

-- name: unplace_if_displaced
-- While the step $2 was set aside, a run may have put another entry in its place.
UPDATE postbus._steps s SET follows = NULL, fork = NULL WHERE delivery_id = $1 AND name = $2 AND EXISTS (
    SELECT FROM postbus._steps o
    WHERE o.delivery_id = $1 AND o.name <> $2 AND o.fork = s.fork AND o.follows IS NOT DISTINCT FROM s.follows);

-- name: wake_delivery
-- A suspended handler may have lost the wait that would have woken it.
UPDATE postbus._deliveries SET run_at = least(run_at, postbus._clock()) WHERE id = $1 AND state <> 'dead';
