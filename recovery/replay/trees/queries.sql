-- Unless a comment says otherwise, $1 is the ids of tasks.

-- name: lock_out_halting
-- Takes the lock that _halt_batch takes.
SELECT pg_advisory_xact_lock_shared(hashtext('postbus.halting'), 0);

-- name: timed_out_trees
SELECT array(SELECT DISTINCT s.task_id FROM postbus._tasks t, postbus._subtree(t.task_id) s
    WHERE t.task_id = ANY ($1) AND t.halt = 'timed_out');

-- name: lock_halted_deliveries
-- No claim then begins a clean-up.
SELECT FROM postbus._deliveries WHERE task_id = ANY ($1) ORDER BY id FOR UPDATE;

-- name: lock_lines
SELECT array(SELECT task_id FROM postbus._tasks
    WHERE task_id = ANY (array(SELECT unnest(ancestors || task_id) FROM postbus._tasks WHERE task_id = ANY ($1)))
    ORDER BY task_id FOR UPDATE);

-- name: lock_below_ended
SELECT array(SELECT task_id FROM postbus._tasks WHERE task_id = ANY (array(
    SELECT s.task_id FROM postbus._tasks t, postbus._subtree(t.task_id) s
    WHERE t.task_id = ANY ($1) AND (t.halt = 'timed_out' OR t.outcome = 'failed'))) ORDER BY task_id FOR UPDATE);

-- name: standings
-- `has_undo` says that a halt has published an undo of the task, or would.
SELECT task_id, outcome, error, deadline, parent_id, ancestors, halt, halted_by, halts_all,
    (SELECT deadline FROM postbus._tasks WHERE task_id = t.halted_by) AS halt_deadline,
    (SELECT true FROM postbus._undos u WHERE u.task_id = t.task_id AND postbus._would_undo(t, u) LIMIT 1) AS has_undo
FROM postbus._tasks t WHERE task_id = ANY ($1);

-- name: still_running
SELECT DISTINCT task_id, agent FROM postbus._deliveries WHERE task_id = ANY ($1) AND state = 'running' AND NOT after_end;

-- name: time_out_notices
-- The TaskTimedOut deliveries that no handler has acted on. Handled later, one would give up on the reopened task.
SELECT array(SELECT id FROM postbus._deliveries
    WHERE task_id = ANY ($1) AND type = 'TaskTimedOut' AND after_end AND (runs = 0 OR state = 'dead'));

-- name: restore_timed_out
-- Undoes the withdrawals of the tasks $1. This is not the insert of routing.sql, which makes new, ready deliveries
-- for today's subscribers: each row gets its old id back, under which its steps and failures are stored, and its old
-- agent and key. It returns as a dead letter, which the replay treats like any other. `runs` makes a claim load steps.
WITH back AS (
    DELETE FROM postbus._withdrawn w USING postbus.outbox m
    WHERE w.task_id = ANY ($1) AND w.reason = 'timed_out' AND m.message_id = w.message_id
    RETURNING w.*, m.position, m.type, m.priority, m.wants_reply, m.after_end, m.due_at, m.tenant
)
INSERT INTO postbus._deliveries (
    id, message_id, task_id, agent, key, type, priority, wants_reply, after_end, queued_at, due_at, run_at,
    place, runs, state, tenant)
SELECT delivery_id, message_id, task_id, agent, key, type, priority, wants_reply, after_end, now, due_at, now,
    position, CASE WHEN due_at > now THEN 0 ELSE 1 END, 'dead', tenant
FROM back, postbus._clock() now;

-- name: recheck_tasks
-- A reopened task may be paused, or have nothing to run.
INSERT INTO postbus._stall_checks (task_id) SELECT id FROM unnest($1::text[]) id, postbus._apply_pause(id);

-- name: resume_deliveries
-- A handler that has yet to clean up goes on instead. What the time-out set going is ordinary work from now on, which
-- the next halt stops.
WITH resumed AS (
    UPDATE postbus._deliveries SET stopping = false, after_end = false
    WHERE task_id = ANY ($1) AND (stopping OR after_end) RETURNING message_id
)
UPDATE postbus.outbox SET after_end = false WHERE after_end AND message_id IN (SELECT message_id FROM resumed);

-- name: cancel_children
-- A failure cancels the children, however far the sweeper has come with that.
SELECT postbus._halt_children(t, array(SELECT task_id FROM postbus._tasks WHERE parent_id = t.task_id AND halt IS NULL))
FROM postbus._tasks t WHERE task_id = ANY ($1) AND halt IS NULL;

-- name: cancelled_children
SELECT parent_id, count(*) FROM postbus._tasks WHERE parent_id = ANY ($1) AND outcome = 'cancelled' GROUP BY 1 ORDER BY 1;

-- name: lift_halts
-- Gives the tasks the deadlines $2, where not null. Those for which $3 holds lose their outcomes. One that stays
-- failed has its children cancelled again.
UPDATE postbus._tasks t SET (outcome, error, finished_at) = (SELECT outcome, error, finished_at WHERE NOT r.reopens),
    (halted_by, ending) = (SELECT t.task_id, 'halting' WHERE outcome = 'failed' AND NOT r.reopens),
    halt = NULL, halts_all = false, forgiven_messages = 0, forgiven_tokens = 0, forgiven_cost = 0,
    deadline_is_over = false, stall_reported = false, deadline = coalesce(r.deadline, t.deadline)
FROM unnest($1::text[], $2::timestamptz[], $3::boolean[]) r (task_id, deadline, reopens) WHERE t.task_id = r.task_id;

-- name: withdraw
-- $1 is the ids of deliveries.
SELECT postbus._withdraw_deliveries($1, 'the task was reopened');
