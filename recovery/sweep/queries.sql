-- name: due_chores
SELECT postbus._due_chores();

-- name: due_chores_and_workers
SELECT postbus._due_chores(), array(SELECT ROW(name, beats) FROM postbus._workers);

-- name: do_chore
-- One batch of the chore that _due_chores calls $1. Returns how many rows it took.
SELECT CASE $1::text
    WHEN 'wake_waiters' THEN postbus._wake_waiters()
    WHEN 'route_unrouted' THEN postbus._route_unrouted()
    WHEN 'time_out_tasks' THEN postbus._time_out_tasks()
    WHEN 'withdraw_ended' THEN postbus._withdraw_ended()
    WHEN 'expire_leases' THEN postbus._expire_leases()
    WHEN 'report_stalls' THEN postbus._report_stalls() END;

-- name: evict_worker
-- Evicts $1 if its counter of beats still stands at $2. With $3, even a worker that is connected is evicted.
SELECT postbus._remove_worker($1, $2) WHERE $3 OR NOT postbus._is_connected($1);

-- name: record_sample
SELECT postbus._record_sample();

-- name: begin_retention_pass
-- Returns a row if no pass has ended within $1, and none has been active within $2. So a pass whose sweeper died or
-- stopped is taken up soon. Should two passes overlap, they only share the work.
INSERT INTO postbus._prune_progress AS last (active_at, finished_at)
SELECT now, '-infinity' FROM postbus._clock() now
WHERE NOT EXISTS (
    SELECT FROM postbus._prune_progress WHERE finished_at > now - $1::interval OR active_at > now - $2::interval)
ON CONFLICT (only_row) DO UPDATE SET active_at = excluded.active_at
WHERE last.active_at <= excluded.active_at - $2::interval
RETURNING true;

-- name: continue_retention_pass
UPDATE postbus._prune_progress SET active_at = postbus._clock();

-- name: end_retention_pass
UPDATE postbus._prune_progress SET finished_at = postbus._clock();
