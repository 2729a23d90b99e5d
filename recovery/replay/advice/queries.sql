-- Unless a comment or the statement says otherwise, $1 is the ids of the deliveries.

-- name: in_timed_out_tasks
-- The task of each such delivery.
SELECT array(SELECT task_id FROM postbus._deliveries JOIN postbus._tasks USING (task_id)
    WHERE id = ANY ($1) AND halt = 'timed_out' AND NOT (after_end OR stopping) ORDER BY id);

-- name: task_statuses
SELECT task_id, status FROM postbus.tasks WHERE task_id = ANY ($1) ORDER BY task_id;

-- name: steps_of_unknown_outcome
SELECT d.task_id, d.message_id, s.name, d.agent, d.key FROM postbus._deliveries d, postbus._unsettled_steps(d.id) s
WHERE d.id = ANY ($1) ORDER BY s.position;

-- name: stored_failures
SELECT d.id, d.message_id, d.agent, f.* FROM postbus._deliveries d, postbus._stored_failure(d.id) f
WHERE d.id = ANY ($1) ORDER BY d.id;

-- name: divergences
SELECT d.id, d.message_id, d.agent, f.error FROM postbus._deliveries d, postbus._last_failure(d.id) f
WHERE d.id = ANY ($1) AND starts_with(f.error, 'Diverged: ') ORDER BY d.id;

-- name: answered_questions
SELECT agent, postbus._shortened(coalesce(prompt, awaits)) FROM postbus._steps
WHERE delivery_id = ANY ($1) AND kind = 'signal' AND status = 'done' ORDER BY position;

-- name: dead_callees
SELECT callee.id, s.agent, callee.agent, callee.message_id, callee.task_id
FROM postbus._steps s JOIN postbus._deliveries callee ON callee.message_id = s.awaits AND callee.state = 'dead'
WHERE s.delivery_id = ANY ($1) AND s.kind = 'ask' AND s.status IN ('waiting', 'abandoned') AND s.raised IS NULL
ORDER BY s.position;

-- name: dead_callers
SELECT DISTINCT caller.agent, caller.message_id
FROM postbus._deliveries caller JOIN postbus._steps s ON s.delivery_id = caller.id
WHERE caller.state = 'dead' AND s.kind = 'ask' AND NOT (s.status = 'failed' AND postbus._went_on_after(s))
    AND s.awaits IN (SELECT message_id FROM postbus._deliveries WHERE id = ANY ($1) AND wants_reply);

-- name: dead_joiners
-- The dead letters that ended over a wait for the tasks of these deliveries. $2 is their tenant, or null for any.
SELECT DISTINCT p.agent, p.task_id FROM postbus._deliveries p JOIN postbus._steps s ON s.delivery_id = p.id
JOIN postbus._joins j USING (delivery_id, name)
WHERE p.state = 'dead' AND p.tenant = coalesce($2, p.tenant) AND postbus._is_unanswered(s)
    AND j.task_ids && array(SELECT DISTINCT task_id FROM postbus._deliveries WHERE id = ANY ($1));

-- name: paused_tasks
SELECT task_id FROM postbus._tasks t
WHERE task_id IN (SELECT task_id FROM postbus._deliveries WHERE id = ANY ($1)) AND postbus._is_paused(t);

-- name: agents_without_worker
SELECT DISTINCT agent FROM (SELECT DISTINCT agent, type FROM postbus._deliveries WHERE id = ANY ($1)) d
WHERE NOT EXISTS (SELECT FROM postbus._live_workers w WHERE w.handles -> d.agent ? d.type);

-- name: forks
-- Those of the task $1 and of its ancestors, the newest first. An id may be used again after a prune.
SELECT l.task_id, o.task_id AS original, (SELECT status FROM postbus.tasks v WHERE v.task_id = l.task_id)
FROM postbus._task_log l JOIN postbus._tasks o ON o.task_id = postbus._jsonb(l.detail) ->> 'from_task'
WHERE l.event = 'forked' AND l.at >= o.created_at
    AND o.task_id = ANY ((SELECT ancestors || task_id FROM postbus._tasks WHERE task_id = $1)::text[])
ORDER BY l.id DESC LIMIT 6;
