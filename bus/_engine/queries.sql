-- name: register_agents
SELECT postbus._register_agents($1);

-- name: publish
SELECT postbus._publish_batch($1);

-- name: publish_plain
SELECT postbus._publish_plain_messages($1, $2, $3, $4, $5);

-- name: publish_in_transaction
-- $1 is a JSON array of rows, since the caller's driver may not know composite types.
SELECT postbus._publish_in_transaction(array(
    SELECT m FROM json_populate_recordset(CAST(NULL AS postbus._outgoing), CAST(CAST($1 AS text) AS json)) m)) AS value;

-- name: message_to_check
SELECT * FROM postbus.outbox WHERE message_id = $1;

-- name: store_verdict
-- Gives the message $1 the payload $2 and the origin $3, or drops it for the reason $4 and publishes $5 instead.
-- Returns no row if another verdict came first. A dropped message stays unchecked, so that each delivery looks here.
WITH judged AS (
    UPDATE postbus.outbox SET payload = coalesce($2, payload), origin = coalesce($3, origin), dropped = $4,
        unchecked = CASE WHEN $4::text IS NOT NULL THEN unchecked END
    WHERE message_id = $1 AND unchecked IS NOT NULL AND dropped IS NULL RETURNING true
)
SELECT true, CASE WHEN $5::postbus._outgoing[] IS NOT NULL THEN postbus._relay_batch($5, true) END FROM judged;

-- name: answers
-- A row for each of the requests $1 that has ended.
SELECT id, a.* FROM unnest($1::text[]) id, postbus._answer(id) a;

-- name: outside_answers
-- As `answers`, for callers with no claim to lose. A request that is gone has ended too.
SELECT id, a.* FROM unnest($1::text[]) id, LATERAL (
    SELECT * FROM postbus._answer(id)
    UNION ALL
    SELECT 'failed', NULL, NULL, 'The request was erased with its tenant, or pruned.', NULL
    WHERE (SELECT true FROM postbus.outbox WHERE message_id = id) IS NULL
    LIMIT 1) a;

-- name: unrouted_requests
-- The request $1 if it is unrouted, or with null a batch of the overdue ones. Then the names of all agents.
SELECT array_agg(message_id), array_agg(recipient), array(SELECT name FROM postbus._agents)
FROM postbus.outbox WHERE wants_reply AND message_id = ANY (array(
    SELECT message_id FROM postbus._unrouted WHERE message_id = $1
    UNION ALL
    (SELECT message_id FROM postbus._unrouted WHERE $1 IS NULL AND fails_at <= (SELECT postbus._clock()) LIMIT 500)));

-- name: withdraw_unknown_requests
SELECT postbus._withdraw_unknown_requests($1, $2);

-- name: task_endings
-- A row for each of the tasks $1 that has ended. A task that is gone has ended too, with a null status.
SELECT id, t.status, t.error, (SELECT result FROM postbus._tasks WHERE task_id = id)
FROM unnest($1::text[]) id LEFT JOIN LATERAL (
    SELECT status, error FROM postbus.tasks WHERE task_id = id LIMIT 1
) t ON true
WHERE t.status IS NULL OR t.status IN ('completed', 'failed', 'cancelled', 'timed_out');

-- name: commit_and_claim
SELECT * FROM postbus._commit_and_claim($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13);

-- name: large_values
-- The payload and the state that a claim left out.
SELECT (SELECT payload FROM postbus.outbox WHERE message_id = $1),
    (SELECT state FROM postbus._states WHERE agent = $2 AND tenant = $3 AND key = $4);

-- name: claims_of
SELECT token, stopping, (SELECT postbus._is_paused(t) FROM postbus._tasks t WHERE t.task_id = d.task_id) AS is_paused
FROM postbus._deliveries d WHERE state = 'running' AND worker = $1;

-- name: has_chores
SELECT cardinality(postbus._due_chores()) > 0;

-- name: has_work
-- What the status `running` stands for, among the deliveries that $1, {agent: [type, ...]}, may claim. Each ORDER BY
-- is that of an index: without it the planner bets on an early hit, and reads every other agent's backlog.
SELECT EXISTS (SELECT FROM jsonb_each($1) h (name, types), LATERAL (
    (SELECT FROM postbus._deliveries WHERE agent = h.name AND h.types ?| ARRAY[type, '*']
        AND state = 'running'
     ORDER BY worker LIMIT 1)
    UNION ALL
    (SELECT FROM postbus._claimable WHERE agent = h.name AND h.types ?| ARRAY[type, '*']
        AND run_at < 'infinity' AND tenant <> ALL (array(SELECT tenant FROM postbus._erasures))
        AND (run_at <= statement_timestamp() + postbus._skipped() OR state = 'ready' AND runs > 0)
     ORDER BY priority, lane, run_at, id LIMIT 1)) found);

-- name: hold_alive_lock
-- Postgres frees this lock the moment the process dies, which tells a killed worker from a slow one.
SELECT pg_advisory_lock_shared(hashtext('postbus.alive'), hashtext($1));

-- name: join
WITH noted AS (
    INSERT INTO postbus._retentions SELECT agent, $7, postbus._clock() FROM jsonb_object_keys($4) agent
    ORDER BY agent COLLATE "C" ON CONFLICT (agent, retention) DO UPDATE SET seen_at = excluded.seen_at
)
INSERT INTO postbus._workers (name, host, pid, handles, declares, pooled, retention) VALUES ($1, $2, $3, $4, $5, $6, $7)
ON CONFLICT DO NOTHING RETURNING postbus._clock();

-- name: set_handles
UPDATE postbus._workers SET handles = $2 WHERE name = $1 RETURNING true;

-- name: beat
-- A beat that a database crash loses harms nothing, so it does not wait for the disk. `places` is this worker's
-- place among those that could take the same mail: see tuning/sharing.py.
UPDATE postbus._workers me SET beats = beats + 1, last_seen = clock_timestamp(), has_room = $2 WHERE name = $1
RETURNING rechecks, postbus._clock(), set_config('synchronous_commit', 'off', true), (
    SELECT json_object_agg(agent, ARRAY[before, others]) FROM (
        SELECT agent, count(*) FILTER (WHERE w.name < me.name) AS before, count(*) AS others
        FROM postbus._workers w, jsonb_object_keys(w.handles) agent
        WHERE w.name <> me.name AND w.has_room AND w.last_seen > me.last_seen - interval '1s'
            AND w.handles -> agent @> (me.handles -> agent) AND w.handles -> agent <@ (me.handles -> agent)
        GROUP BY agent) counted) AS places;

-- name: wake_other_workers
-- Mail that fell to a worker as it filled up is left to whoever has room.
SELECT pg_notify('postbus', ''), set_config('synchronous_commit', 'off', true);

-- name: reconnect
SELECT postbus._reconnect_worker($1, $2, $3);

-- name: sign_off
SELECT postbus._remove_worker($1, NULL);

-- name: stored_entries
SELECT *, postbus._clock() AS now FROM postbus._entries WHERE delivery_id = $1 ORDER BY position;

-- name: begin_session (any revision)
-- The lock marks the transaction as that of the claim $1, so that a takeover can find and end it. A mention of the
-- revision would make a migration wait for the whole handler; the commit has one.
SELECT pg_advisory_xact_lock_shared($1), postbus._check_primary(), postbus._open_session($2);

-- name: hold_claim
-- No row if the claim ($1, $2) is lost. Otherwise it holds until this transaction ends, which a takeover can make it do.
SELECT FROM postbus._deliveries, pg_advisory_xact_lock_shared($2) WHERE id = $1 AND token = $2 FOR KEY SHARE OF _deliveries;

-- name: finish_in_session
SELECT postbus._finish_in_session($1) FROM postbus._close_session();

-- name: end_sessions
-- Ends the open transactions of the claims $1.
SELECT postbus._end_transactions(NULL, $1);

-- name: note_history_reader
INSERT INTO postbus._history_readers VALUES ($1) ON CONFLICT DO NOTHING;

-- name: mailbox_history
-- What the mailbox ($1, $5, $2) handled of the types $4 before the message $3. In a rebuild that message is in the inbox
-- already, and so are later ones.
SELECT m.message_id, m.task_id, m.type, m.topic, m.sender, m.payload, m.untyped
FROM postbus.inbox i JOIN postbus.outbox m USING (message_id)
WHERE i.agent = $1 AND i.tenant = $5 AND i.key = $2 AND i.ordinal IS NOT NULL AND m.type = ANY ($4)
    AND i.position < coalesce(
        (SELECT position FROM postbus.inbox WHERE (message_id, agent, key) = ($3, $1, $2)), 9223372036854775807)
ORDER BY i.position;

-- name: cancel_task
-- For the agent $2. Returns null if there is no task $1, or none that the tenant $3 may see.
-- The sweeper is told, and does the halting.
WITH cancelled AS MATERIALIZED (
    SELECT postbus._cancel(task_id) AS changed FROM postbus._tasks WHERE task_id = $1 AND $3 IN ('', tenant)
), logged AS (
    INSERT INTO postbus._task_log (actor, event, task_id, detail) SELECT $2, 'cancelled', $1, '{}' FROM cancelled WHERE changed
    RETURNING pg_notify('postbus_answers', '')
)
SELECT (SELECT changed FROM cancelled);

-- name: write_chunks
SELECT postbus._write_chunks($1, $2, $3, $4, $5, $6);

-- name: write_progress
SELECT postbus._write_progress($1, $2, $3);

-- name: clear_old_chunks
SELECT postbus._clear_old_chunks($1);

-- name: lock_schedules
SELECT pg_advisory_xact_lock(hashtext('postbus.schedules'), 0);

-- name: stored_schedules
SELECT *, postbus._clock() AS now FROM postbus._schedules WHERE name = ANY ($1);

-- name: add_schedule
INSERT INTO postbus._schedules (name, number, last_tick)
VALUES ($1, (SELECT coalesce(max(number), 0) + 1 FROM postbus._schedules WHERE name = $1), postbus._clock())
RETURNING *;

-- name: mark_schedule
UPDATE postbus._schedules SET agents = array(SELECT DISTINCT unnest(agents || $3::text[])),
    messages = array(SELECT DISTINCT unnest(messages || $4::text[]))
WHERE name = $1 AND number = $2;

-- name: declare_schedule
-- Another row with the same digest is merged: it is that of workers which were deployed ahead of these.
WITH twins AS (DELETE FROM postbus._schedules WHERE name = $1 AND number <> $2 AND digest = $5 RETURNING *)
UPDATE postbus._schedules SET cron = $3, timezone = $4, digest = $5, confirmed_at = postbus._clock(),
    replaced = CASE WHEN (cron, timezone) <> ($3, $4) THEN ARRAY[cron, timezone] ELSE replaced END,
    last_tick = greatest(last_tick, $6, (SELECT max(last_tick) FROM twins)),
    agents = agents || array(SELECT unnest(agents) FROM twins)
WHERE name = $1 AND number = $2;

-- name: confirm_schedule
UPDATE postbus._schedules SET confirmed_at = postbus._clock() WHERE (name, number, cron, timezone) = ($1, $2, $3, $4);

-- name: fire_schedule
-- Of the workers that see the tick $5, the one that moves last_tick publishes.
WITH moved AS (
    UPDATE postbus._schedules SET last_tick = $5
    WHERE (name, number, cron, timezone) = ($1, $2, $3, $4) AND last_tick < $5 RETURNING name
)
SELECT postbus._relay_batch($6, true) FROM moved;

-- name: undone_step
-- The step that the undo message $1 of task $2 is for. A corrected payload is a new message, caused by the one before.
-- A step with no row had the key of the run that stored its undo.
WITH RECURSIVE copies (message_id) AS (
    SELECT $1::text COLLATE "C"
    UNION ALL
    SELECT caused_by FROM copies JOIN postbus.outbox USING (message_id) WHERE starts_with(caused_by, 'postbus.undo:')
)
SELECT u.name, CASE WHEN s.status IN ('done', 'failed') THEN s.status WHEN s.status = 'not done' THEN 'failed' ELSE 'unknown' END,
    CASE s.status WHEN 'done' THEN s.result END,
    postbus._step_key(coalesce(s.message_id, m.caused_by), m.sender, coalesce(s.key, m.sender_key), u.name), u.delivery_id
FROM postbus._undos u CROSS JOIN json_populate_record(NULL::postbus._outgoing, u.message) m
LEFT JOIN LATERAL (
    SELECT status, result, message_id, key FROM postbus._all_steps
    WHERE delivery_id = u.delivery_id AND name = u.name AND u.dropped_step IS NULL
    UNION ALL
    SELECT 'done', u.dropped_step ->> 'result', u.dropped_step ->> 'message_id', NULL WHERE u.dropped_step IS NOT NULL
) s ON true
WHERE u.task_id = $2 AND u.id = ANY (array(
    SELECT substring(message_id FROM '^postbus\.undo:(\d{1,18})$')::bigint FROM copies));

-- name: fork_guard
-- That of the nearest fork above the task $1, also across detached starts, with that line of tasks. A chain of detached
-- tasks may have any length, so it is followed only in a database that has a fork.
WITH RECURSIVE trees (hops, line) AS (
    SELECT 0, ancestors || task_id FROM postbus._tasks
    WHERE task_id = $1 AND EXISTS (SELECT FROM postbus._task_log WHERE event = 'forked')
    UNION ALL
    SELECT hops + 1, s.ancestors || s.task_id FROM trees, LATERAL (
        SELECT s.* FROM postbus.outbox start
        JOIN postbus.outbox cause ON cause.message_id = start.caused_by AND cause.position < start.position
        JOIN postbus._tasks s ON s.task_id = cause.task_id
        WHERE start.message_id = 'postbus.start:' || line[1] AND s.task_id <> ALL (line) OFFSET 0) s
    WHERE NOT EXISTS (SELECT FROM postbus._task_log WHERE task_id = line[1] AND event = 'forked')
)
SELECT (SELECT result FROM postbus._steps WHERE task_id = top AND name = 'postbus.guard' LIMIT 1),
    array(SELECT unnest(line) FROM trees)
FROM (SELECT line[1] AS top FROM trees ORDER BY hops DESC LIMIT 1) last
WHERE EXISTS (SELECT FROM postbus._task_log WHERE task_id = top AND event = 'forked');

-- name: task_is_stopped
SELECT halt IS NOT NULL OR outcome = 'failed' FROM postbus._tasks WHERE task_id = $1;

-- name: has_failed_with
-- Whether an error of the delivery $1 had the words $3, since the end of its task $2 if that has ended.
SELECT EXISTS (SELECT FROM postbus._failures WHERE delivery_id = $1 AND strpos(error, $3) > 0
    AND failed_at >= coalesce((SELECT finished_at FROM postbus._tasks WHERE task_id = $2), '-infinity'));

-- name: hold_threads (any revision)
-- Takes the locks named in $1, and lets go of those in $2: see left_threads.py.
SELECT (SELECT count(pg_advisory_lock_shared(hashtextextended(name, 0))) FROM unnest($1::text[]) name),
    (SELECT count(pg_advisory_unlock_shared(hashtextextended(name, 0))) FROM unnest($2::text[]) name);

-- name: has_no_thread (any revision)
SELECT pg_try_advisory_xact_lock(hashtextextended($1, 0));

-- name: was_erased
-- Whether an erase has taken the message $1 of the tenant $2. This may be another database than the handler's own, and
-- the role a publisher's.
SELECT postbus._was_erased($1, $2);
