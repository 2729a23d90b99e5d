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
    WHEN 'go_on_halting' THEN postbus._go_on_halting()
    WHEN 'expire_leases' THEN postbus._expire_leases()
    WHEN 'check_tasks' THEN postbus._check_tasks() END;

-- name: sample_messages
SELECT root_id, positions FROM postbus._sample_messages();

-- name: ancestry
SELECT * FROM postbus._ancestry($1, $2);

-- name: sample_loose_piles
-- The positions of the messages of one in $3 of the newest such deliveries, for each tenant that has about $4 or more.
SELECT tenant, array_agg(place)
FROM (SELECT tenant, place FROM postbus._loose_in_loop($1, $2) ORDER BY id DESC LIMIT 200000) pile
WHERE random() * $3::integer < 1 GROUP BY tenant HAVING count(*) * $3 >= $4::integer;

-- name: put_off_loop
SELECT postbus._put_off_loop($1, $2, $3);

-- name: stop_loop
SELECT postbus._stop_loop($1, $2, $3, $4, $5);

-- name: pause_loop
SELECT postbus._pause_loop($1, $2, $3, $4);

-- name: evict_worker
-- Evicts $1 if its counter of beats still stands at $2. With $3, even a worker that is connected is evicted.
SELECT postbus._remove_worker($1, $2) WHERE $3 OR NOT postbus._is_connected($1);

-- name: record_sample
SELECT postbus._record_sample();

-- name: begin_retention_pass
-- Returns a row if no pass with the setting $1 has ended within $2, and none has been active within $3. So a pass whose
-- sweeper died or stopped is taken up soon. Should two passes overlap, they only share the work.
INSERT INTO postbus._prune_progress AS last (setting, active_at, finished_at)
SELECT $1::text, now, '-infinity' FROM postbus._clock() now
WHERE NOT EXISTS (SELECT FROM postbus._prune_progress
    WHERE setting = $1 AND (finished_at > now - $2::interval OR active_at > now - $3::interval))
ON CONFLICT (setting) DO UPDATE SET active_at = excluded.active_at
WHERE last.active_at <= excluded.active_at - $3::interval
RETURNING true;

-- name: continue_retention_pass
UPDATE postbus._prune_progress SET active_at = postbus._clock() WHERE setting = $1;

-- name: end_retention_pass
UPDATE postbus._prune_progress SET finished_at = postbus._clock() WHERE setting = $1;

-- name: renew_retentions
INSERT INTO postbus._retentions
SELECT DISTINCT agent COLLATE "C", retention, (SELECT postbus._clock())
FROM postbus._workers, jsonb_object_keys(handles) agent ORDER BY 1, 2
ON CONFLICT (agent, retention) DO UPDATE SET seen_at = excluded.seen_at;

-- name: drop_replaced_retentions
-- A setting is replaced once the agent has run without it for a day, or for the new retention if that is shorter. Until
-- then it may be that of a second bus, which is only restarting.
DELETE FROM postbus._retentions old WHERE EXISTS (
    SELECT FROM postbus._retentions new
    WHERE new.agent = old.agent AND extract(epoch FROM new.seen_at - old.seen_at) > least(new.retention, 86400));

-- name: agents_kept_longer
SELECT array(SELECT name FROM postbus._agents
    WHERE coalesce((SELECT max(retention) FROM postbus._retentions WHERE agent = name), 'Infinity') > $1 ORDER BY name);
