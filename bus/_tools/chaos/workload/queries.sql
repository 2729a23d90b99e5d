-- name: insert_order (any revision)
INSERT INTO chaos.orders VALUES ($1);

-- name: lock_other_deliveries
-- Those of task $1 whose messages are not among $2.
SELECT FROM postbus.pending WHERE task_id = $1 AND message_id <> ALL ($2) FOR KEY SHARE;

-- name: is_cancelled
SELECT status = 'cancelled' FROM postbus.tasks WHERE task_id = $1;

-- name: has_stopped_running
SELECT NOT EXISTS (SELECT FROM postbus.pending WHERE message_id = $1 AND worker IS NOT NULL);

-- name: is_suspended
SELECT EXISTS (SELECT FROM postbus.pending WHERE task_id = $1 AND status = 'waiting' AND worker IS NULL);

-- name: is_nothing_pending
SELECT NOT EXISTS (SELECT FROM postbus.pending);

-- name: has_handled_since_joining
-- A worker that was evicted joins again under a new name.
SELECT EXISTS (SELECT FROM postbus.workers w JOIN postbus.handled USING (worker) WHERE w.pid = $1);

-- name: has_ended
SELECT outcome IS NOT NULL AND ending IS NULL FROM postbus._tasks WHERE task_id = $1;

-- name: is_held_or_over
-- Whether task $1 has an outcome, or is paused with no handler of its tree running.
SELECT status = 'completed' OR status = 'paused' AND NOT EXISTS (
    SELECT FROM postbus.pending JOIN postbus._subtree($1) USING (task_id) WHERE worker IS NOT NULL)
FROM postbus.tasks WHERE task_id = $1;
