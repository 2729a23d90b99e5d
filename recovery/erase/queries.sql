-- name: count
SELECT (SELECT count(*) FROM postbus._tasks WHERE tenant = $1 AND tenant <> '') AS tasks,
    (SELECT count(*) FROM postbus.outbox WHERE tenant = $1 AND tenant <> '') AS messages,
    (SELECT count(*) FROM postbus._states WHERE tenant = $1) AS states,
    (SELECT count(*) FROM postbus._chat_entries WHERE tenant = $1 AND tenant <> '') AS chat_entries,
    (SELECT count(*) FROM postbus.memories WHERE tenant = $1 AND tenant <> '') AS memories,
    (SELECT count(*) FROM postbus._tokens WHERE tenant = $1) AS tokens;

-- name: is_known
-- $2 are the tables whose rows go by their tenant alone.
SELECT EXISTS (SELECT FROM postbus._erasures WHERE tenant = $1) OR EXISTS (SELECT FROM postbus._tokens WHERE tenant = $1)
    OR EXISTS (SELECT FROM unnest('{outbox,_tasks}'::text[] || $2::text[]) name
        WHERE cardinality(postbus._find_rows(name, $1, 1)) > 0);

-- name: tokens
SELECT array(SELECT name FROM postbus._tokens WHERE tenant = $1 ORDER BY name),
    has_table_privilege('postbus._tokens', 'DELETE');

-- name: revoke_tokens
DELETE FROM postbus._tokens WHERE tenant = $1 RETURNING true;

-- name: begin
-- Takes up an erase that has begun.
INSERT INTO postbus._erasures AS old (tenant, counts) VALUES ($1, '{}')
ON CONFLICT (tenant) DO UPDATE SET counts = old.counts RETURNING id, counts;

-- name: lock_erasure
-- No row if another call has finished it.
SELECT counts FROM postbus._erasures WHERE tenant = $1 AND id = $2 FOR UPDATE;

-- name: store_counts
UPDATE postbus._erasures SET counts = $2 WHERE tenant = $1;

-- name: end
-- The record is no tenant's, so a later erase of the name leaves it. Workers look for what came too late to be erased.
WITH ended AS (DELETE FROM postbus._erasures WHERE tenant = $1)
INSERT INTO postbus._task_log (actor, event, detail) VALUES ($2, 'erased', $3) RETURNING pg_notify('postbus', '');

-- name: yield_locks_and_use_indexes
-- An exchange waits 200 ms for a lock. Where it and an erase want each other's, the erase gives way first.
SET LOCAL lock_timeout = '100ms'; SET LOCAL jit = off; SET LOCAL enable_seqscan = off;
SET LOCAL enable_bitmapscan = off; SET LOCAL plan_cache_mode = force_custom_plan;

-- name: writers
-- The open transactions, of those in $1 unless that is null, that claim for tenants, hold off an erase, or write for a
-- run without locking its delivery. A statement locks its tables before it takes its snapshot, so any other sees what
-- is committed.
SELECT array(
    SELECT DISTINCT virtualtransaction FROM pg_locks
    WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database())
        AND ($1::text[] IS NULL OR virtualtransaction = ANY ($1))
        AND (relation = 'postbus._barred_tenants'::regclass OR mode = 'RowExclusiveLock'
            AND relation = ANY ('{postbus._steps,postbus._chunks,postbus._progress}'::regclass[])));

-- name: take_claims_away
-- Returns the tokens that no longer hold, and the workers that had them.
WITH running AS MATERIALIZED (
    SELECT id, token, worker FROM postbus._deliveries WHERE state = 'running' AND tenant || '' = $1 FOR UPDATE
), released AS (
    UPDATE postbus._deliveries SET state = 'ready', worker = NULL, token = NULL
    WHERE id = ANY (array(SELECT id FROM running))
)
SELECT array_agg(token), array_agg(DISTINCT worker), postbus._request_recheck(array_agg(DISTINCT worker)) FROM running;

-- name: beats
SELECT name, beats FROM postbus._workers WHERE name = ANY ($1);

-- name: end_sessions
SELECT postbus._end_transactions(NULL, $1);

-- name: find_work
-- Up to $2 of the tenant's deliveries, messages and tasks, from one snapshot. An index of deliveries by tenant would
-- slow every exchange, so this takes a pass over them.
SELECT array(SELECT id FROM postbus._deliveries WHERE tenant || '' = $1 LIMIT $2),
    array(SELECT message_id FROM postbus.outbox WHERE tenant = $1 AND tenant <> '' LIMIT $2),
    array(SELECT task_id FROM postbus._tasks WHERE tenant = $1 AND tenant <> '' LIMIT $2);

-- name: allow_a_pass
SET LOCAL enable_seqscan = on;

-- name: find_rows
SELECT postbus._find_rows($1, $2, $3);

-- name: delete_rows
SELECT postbus._delete_rows($1, $2, $3);

-- name: unsubscribe_hubs
DELETE FROM postbus._subscribers WHERE topic = ANY (array(
    SELECT postbus._chat_hub_topic(tenant, key, name) FROM postbus._chat_hubs WHERE ctid = ANY ($2) AND tenant || '' = $1));

-- name: own_messages
-- Those of $1 that are still the tenant's. A prune, or another call, may have freed an id for someone else.
SELECT array(SELECT message_id FROM postbus.outbox WHERE message_id = ANY ($1) AND tenant || '' = $2);

-- name: own_tasks
SELECT array(SELECT task_id FROM postbus._tasks WHERE task_id = ANY ($1) AND tenant || '' = $2);

-- name: thin_out
-- Deletes up to $4 rows from each table in which the deliveries $1, the messages $2 or the tasks $3 may have very many.
-- Returns whether that was all.
WITH deliveries AS MATERIALIZED (
    SELECT unnest($1::bigint[]) AS id
    UNION ALL SELECT delivery_id FROM postbus.inbox WHERE message_id = ANY ($2)
    UNION ALL SELECT delivery_id FROM postbus._withdrawn WHERE message_id = ANY ($2)
), steps AS (
    DELETE FROM postbus._steps WHERE ctid = ANY (array(
        SELECT ctid FROM postbus._steps WHERE delivery_id = ANY (array(SELECT id FROM deliveries)) LIMIT $4))
    RETURNING 1
), chunks AS (
    DELETE FROM postbus._chunks WHERE ctid = ANY (array(SELECT ctid FROM postbus._chunks WHERE task_id = ANY ($3) LIMIT $4))
    RETURNING 1
), signals AS (
    DELETE FROM postbus._signals WHERE ctid = ANY (array(
        SELECT ctid FROM postbus._signals WHERE task_id = ANY ($3) LIMIT $4))
    RETURNING 1
), events AS (
    -- Not those that a watcher would number again.
    DELETE FROM postbus._task_events WHERE ctid = ANY (array(
        SELECT ctid FROM postbus._task_events WHERE task_id = ANY ($3) AND kind <> 'child' LIMIT $4))
    RETURNING 1
)
SELECT $4 > greatest((SELECT count(*) FROM steps), (SELECT count(*) FROM chunks), (SELECT count(*) FROM signals),
    (SELECT count(*) FROM events));

-- name: hold_off_routing
-- A backfill or a new subscription could deliver a message that is being deleted.
SELECT pg_advisory_xact_lock_shared(hashtext('postbus.routing'), 0);

-- name: delete_deliveries
-- Their tasks are cancelled, or the sweeper would find them idle, and might complete them. Their mailboxes need no
-- lock, as nothing in them starts again.
WITH gone AS (DELETE FROM postbus._deliveries WHERE id = ANY ($1) RETURNING task_id),
steps AS (DELETE FROM postbus._steps WHERE delivery_id = ANY ($1)),
not_done AS (DELETE FROM postbus._steps_not_done WHERE delivery_id = ANY ($1)),
failures AS (DELETE FROM postbus._failures WHERE delivery_id = ANY ($1))
UPDATE postbus._tasks SET outcome = 'cancelled', halt = 'cancelled', halted_by = task_id,
    finished_at = postbus._clock(), error = 'Its tenant was erased.'
WHERE outcome || '' IS NULL AND task_id = ANY (array(
    SELECT unnest(ancestors || task_id) FROM postbus._tasks WHERE task_id = ANY (array(SELECT task_id FROM gone))));

-- name: delete_messages
WITH handled AS (DELETE FROM postbus.inbox WHERE message_id = ANY ($1) RETURNING delivery_id),
withdrawn AS (DELETE FROM postbus._withdrawn WHERE message_id = ANY ($1) RETURNING delivery_id),
ended AS (SELECT array(SELECT delivery_id FROM handled UNION ALL SELECT delivery_id FROM withdrawn) AS ids),
steps AS (DELETE FROM postbus._steps WHERE delivery_id = ANY ((SELECT ids FROM ended)::bigint[])),
not_done AS (DELETE FROM postbus._steps_not_done WHERE delivery_id = ANY ((SELECT ids FROM ended)::bigint[])),
failures AS (DELETE FROM postbus._failures WHERE delivery_id = ANY ((SELECT ids FROM ended)::bigint[])),
unrouted AS (DELETE FROM postbus._unrouted WHERE message_id = ANY ($1)),
messages AS (DELETE FROM postbus.outbox WHERE message_id = ANY ($1) RETURNING 1)
SELECT count(*) FROM messages;

-- name: lock_tasks
-- As prune does, it skips a task that a publisher, the sweeper or a watcher has. The sampler of loops skips a look.
WITH locked AS MATERIALIZED (SELECT task_id FROM postbus._tasks WHERE task_id = ANY ($1) FOR UPDATE SKIP LOCKED)
SELECT array(SELECT task_id FROM locked
    WHERE pg_try_advisory_xact_lock(hashtext('postbus.prune'), postbus._prune_bucket(task_id))
        AND pg_try_advisory_xact_lock(hashtext('postbus.events'), hashtext(task_id)))
FROM pg_advisory_xact_lock_shared(hashtext('postbus.loops'), 0);

-- name: delete_tasks
-- With all that was added to them since their messages went. Returns how many messages those were.
WITH messages AS (DELETE FROM postbus.outbox WHERE task_id = ANY ($1) RETURNING message_id),
unrouted AS (DELETE FROM postbus._unrouted WHERE message_id = ANY (array(SELECT message_id FROM messages))),
deliveries AS (DELETE FROM postbus._deliveries WHERE task_id = ANY ($1)),
handled AS (DELETE FROM postbus.inbox WHERE task_id = ANY ($1)),
withdrawn AS (DELETE FROM postbus._withdrawn WHERE task_id = ANY ($1)),
failures AS (DELETE FROM postbus._failures WHERE task_id = ANY ($1)),
steps AS (DELETE FROM postbus._steps WHERE task_id = ANY ($1)),
not_done AS (DELETE FROM postbus._steps_not_done WHERE task_id = ANY ($1)),
signals AS (DELETE FROM postbus._signals WHERE task_id = ANY ($1)),
actions AS (DELETE FROM postbus._task_log WHERE task_id = ANY ($1)),
chunks AS (DELETE FROM postbus._chunks WHERE task_id = ANY ($1)),
usage AS (DELETE FROM postbus._usage WHERE task_id = ANY ($1)),
events AS (DELETE FROM postbus._task_events WHERE task_id = ANY ($1)),
samples AS (DELETE FROM postbus._loop_samples WHERE root_id = ANY ($1)),
tasks_with_their_progress_and_undos AS (DELETE FROM postbus._tasks WHERE task_id = ANY ($1))
SELECT count(*) FROM messages;

-- name: end_joins
-- For the handlers of no tenant that wait for the tasks $1, which are gone.
SELECT postbus._count_endings($1);

-- name: drop_void_chores
-- The chores for tasks and requests that are gone hold their ids, until a sweeper runs.
WITH checks AS (
    DELETE FROM postbus._stall_checks WHERE id = ANY (array(
        SELECT id FROM postbus._stall_checks c
        WHERE (SELECT true FROM postbus._tasks WHERE task_id = c.task_id) IS NULL
            AND (SELECT true FROM postbus._awaited WHERE task_id = c.task_id LIMIT 1) IS NULL
        ORDER BY id FOR UPDATE SKIP LOCKED))
)
DELETE FROM postbus._wakeups WHERE id = ANY (array(
    SELECT id FROM postbus._wakeups w
    WHERE (SELECT true FROM postbus._tasks WHERE task_id = w.task_id) IS NULL
        AND (SELECT true FROM postbus.outbox WHERE message_id = w.awaits) IS NULL
        AND (SELECT true FROM postbus._steps WHERE awaits = w.awaits AND status = 'waiting'
            AND coalesce(task_id, '') = coalesce(w.task_id, '') LIMIT 1) IS NULL
    ORDER BY id FOR UPDATE SKIP LOCKED));
