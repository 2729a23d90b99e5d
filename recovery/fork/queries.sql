-- Reading. $1 is the id of the original.

-- name: task
-- With the tightest limits that it or an ancestor has.
SELECT t.*, postbus._clock() AS now, l.* FROM postbus._tasks t, LATERAL (
    SELECT min(max_messages) AS messages, min(max_tokens) AS tokens, min(max_cost) AS cost,
        min(deadline - created_at) AS time_allowed
    FROM postbus._tasks WHERE task_id = ANY (t.ancestors || t.task_id)) l
WHERE t.task_id = $1;

-- name: messages
-- The task's own, and the first messages of the tasks that it started.
WITH own AS (SELECT * FROM postbus.outbox WHERE task_id = $1)
SELECT * FROM own
UNION ALL
SELECT * FROM postbus.outbox WHERE message_id ^@ 'postbus.start:' AND task_id <> $1
    AND position > (SELECT min(position) FROM own) AND caused_by IN (SELECT message_id FROM own)
ORDER BY position;

-- name: unrouted
SELECT u.* FROM postbus.outbox m JOIN postbus._unrouted u USING (message_id) WHERE m.task_id = $1;

-- name: handled
SELECT * FROM postbus.inbox WHERE task_id = $1 AND delivery_id > 0 ORDER BY position;

-- name: withdrawn
SELECT * FROM postbus._withdrawn WHERE task_id = $1;

-- name: unfinished
SELECT id AS delivery_id, message_id, agent, key FROM postbus._deliveries WHERE task_id = $1;

-- name: entries
SELECT s.*, postbus._is_unanswered(s) AS is_unanswered, j.task_ids AS joined, j.at_least
FROM postbus._steps s LEFT JOIN postbus._joins j USING (delivery_id, name)
WHERE s.task_id = $1 ORDER BY s.position;

-- name: undos
-- Those that have gone out, or yet may.
SELECT u.delivery_id, u.name FROM postbus._undos u JOIN postbus._tasks t USING (task_id)
WHERE t.task_id = $1 AND postbus._would_undo(t, u) ORDER BY u.id;

-- name: mailboxes
-- Those of the agents $2 under the keys $3 that have state. One is the task's own if it is named after the task, and
-- holds nothing from outside the task's tree.
SELECT b.agent, own.tenant, b.key, s.state, s.ordinal, s.updated_at, b.key = $1 AND s.imported IS NOT TRUE AND NOT EXISTS (
    SELECT FROM postbus.inbox i WHERE i.agent = b.agent AND i.tenant = own.tenant AND i.key = b.key
        AND i.ordinal IS NOT NULL AND i.task_id IS DISTINCT FROM $1
        AND NOT EXISTS (SELECT FROM postbus._tasks t WHERE t.task_id = i.task_id AND $1 = ANY (t.ancestors))) AS is_own
FROM (SELECT DISTINCT * FROM unnest($2::text[], $3::text[]) given (agent, key)) b
JOIN postbus._agents a ON a.name = b.agent AND a.per IS NOT NULL
JOIN postbus._tasks own ON own.task_id = $1
LEFT JOIN postbus._states s ON s.agent = b.agent AND s.tenant = own.tenant AND s.key = b.key;

-- name: started_tasks
-- $1 is their ids.
SELECT * FROM postbus._tasks WHERE task_id = ANY ($1);

-- name: unsafe_steps_below
-- Those begun in the trees of the tasks $1, and in the detached tasks that these started.
WITH RECURSIVE detached AS MATERIALIZED (
    SELECT cause.task_id AS starter, m.task_id FROM postbus.outbox m JOIN postbus._tasks t USING (task_id)
    JOIN postbus.outbox cause ON cause.message_id = m.caused_by
    WHERE m.message_id ^@ 'postbus.start:' AND t.parent_id IS NULL
), below (top, task_id) AS (
    SELECT id, s.task_id COLLATE "C" FROM unnest($1::text[]) id, postbus._subtree(id) s
    UNION
    SELECT top, s.task_id COLLATE "C" FROM below JOIN detached d ON d.starter = below.task_id, postbus._subtree(d.task_id) s
)
SELECT top, s.* FROM below JOIN postbus._steps s USING (task_id) WHERE s.once;

-- name: last_failures
-- Of the deliveries $1.
SELECT f.delivery_id, f.failed_at, f.traceback FROM unnest($1::bigint[]) d (id), postbus._last_failure(d.id) f;

-- name: mailboxes_below
-- The mailboxes that the trees of the tasks $1 have used, and that are named after none of their tasks.
SELECT DISTINCT id AS top, i.agent, i.key FROM unnest($1::text[]) id, postbus._subtree(id) below
JOIN postbus.inbox i USING (task_id) WHERE i.ordinal IS NOT NULL AND i.key <> i.task_id;

-- name: queued_signals
SELECT * FROM postbus._signals WHERE task_id = $1 AND wait_id IS NULL AND prompt IS NULL AND set_aside IS NULL
ORDER BY position;

-- name: first_said
SELECT (SELECT min(said_at) FROM postbus._chat_entries WHERE task_id = $1);

-- name: status
SELECT status FROM postbus.tasks WHERE task_id = $1;

-- name: origin
-- There is no row if the task does not exist, and a null if it is no fork.
SELECT (SELECT detail FROM postbus._task_log WHERE task_id = $1 AND event = 'forked' LIMIT 1)
FROM postbus._tasks WHERE task_id = $1;

-- Writing. Rows come as JSON arrays.

-- name: lock_id
SELECT pg_advisory_xact_lock(hashtext('postbus.fork'), hashtext($1));

-- name: hold_off_erase
SELECT postbus._hold_off_erase($1);

-- name: has_task
SELECT EXISTS (SELECT FROM postbus._tasks WHERE task_id = $1 AND tenant || '' = $2 AND created_at = $3);

-- name: draw_numbers
-- $2 values of the identity column $3 of the table $1.
SELECT array(SELECT nextval(pg_get_serial_sequence($1, $3)) FROM generate_series(1, $2));

-- name: insert_tasks
INSERT INTO postbus._tasks (
    task_id, key, created_at, deadline, finished_at, outcome, result, error, max_messages, max_tokens, max_cost,
    idle_outcome, idle_result, parent_id, ancestors, tenant)
SELECT task_id, key, created_at, deadline, finished_at, outcome, result, error, max_messages, max_tokens, max_cost,
    idle_outcome, idle_result, parent_id, ancestors, tenant
FROM json_populate_recordset(NULL::postbus._tasks, $1::text::json);

-- name: insert_messages
INSERT INTO postbus.outbox OVERRIDING SYSTEM VALUE SELECT * FROM json_populate_recordset(NULL::postbus.outbox, $1::text::json);

-- name: insert_unrouted
INSERT INTO postbus._unrouted SELECT * FROM json_populate_recordset(NULL::postbus._unrouted, $1::text::json);

-- name: insert_handled
INSERT INTO postbus.inbox OVERRIDING SYSTEM VALUE SELECT * FROM json_populate_recordset(NULL::postbus.inbox, $1::text::json);

-- name: insert_withdrawn
INSERT INTO postbus._withdrawn SELECT * FROM json_populate_recordset(NULL::postbus._withdrawn, $1::text::json);

-- name: insert_entries
INSERT INTO postbus._steps OVERRIDING SYSTEM VALUE SELECT * FROM json_populate_recordset(NULL::postbus._steps, $1::text::json);

-- name: insert_joins
INSERT INTO postbus._joins SELECT * FROM json_populate_recordset(NULL::postbus._joins, $1::text::json);

-- name: insert_states
INSERT INTO postbus._states SELECT * FROM json_populate_recordset(NULL::postbus._states, $1::text::json);

-- name: insert_signals
INSERT INTO postbus._signals (sent_at, task_id, name, signal_id, value, actor, unset)
SELECT sent_at, task_id, name, signal_id, value, actor, unset FROM json_populate_recordset(NULL::postbus._signals, $1::text::json);

-- name: insert_deliveries
-- `runs` makes a claim load the entries.
WITH made AS (
    INSERT INTO postbus._deliveries (
        id, message_id, task_id, agent, key, type, priority, wants_reply, after_end, queued_at, due_at, run_at, place,
        runs, held, tenant, mailbox, state)
    SELECT d.id, m.message_id, m.task_id, d.agent, d.key, m.type, m.priority, m.wants_reply, false, now, m.due_at,
        greatest(m.due_at, now), m.position, d.runs, d.held, m.tenant,
        (SELECT postbus._mailbox(d.agent, m.tenant, d.key) FROM postbus._agents WHERE name = d.agent AND per IS NOT NULL), 'ready'
    FROM json_populate_recordset(NULL::postbus._deliveries, $1::text::json) d JOIN postbus.outbox m USING (message_id),
        postbus._clock() now
    RETURNING id
)
SELECT array(SELECT id FROM made);

-- name: notify_workers
SELECT postbus._notify_unclaimed($1);

-- name: publish
SELECT postbus._relay_batch(array(SELECT m FROM json_populate_recordset(NULL::postbus._outgoing, $1::text::json) m), true);

-- name: check_task
INSERT INTO postbus._stall_checks (task_id) VALUES ($1);
