-- name: now
SELECT postbus._clock();

-- name: yield_locks_and_use_indexes
-- Where prune and a worker want one lock, prune gives way, and tries its batch again.
-- Like the engine's functions, prune goes by index whatever the statistics say.
SET LOCAL lock_timeout = '100ms'; SET LOCAL jit = off; SET LOCAL enable_seqscan = off;
SET LOCAL enable_bitmapscan = off; SET LOCAL plan_cache_mode = force_custom_plan;

-- name: count_old
SELECT (SELECT count(*) FROM postbus._tasks WHERE created_at < $1)
    + (SELECT count(*) FROM postbus.outbox WHERE published_at < $1 AND task_id IS NULL);

-- name: old_tasks
-- A page of the tasks that were created before $1 and sort after ($2, $3). A root's messages are counted up to $4.
SELECT created_at, task_id, is_root,
    (SELECT count(*) FROM (SELECT FROM postbus.outbox m WHERE m.task_id = t.task_id AND is_root LIMIT $4) own) AS size,
    (SELECT true FROM postbus._tasks WHERE parent_id = t.task_id LIMIT 1) AS has_children
FROM (
    SELECT created_at, task_id, parent_id IS NULL AS is_root FROM postbus._tasks
    WHERE created_at < $1 AND (created_at, task_id) > ($2, $3) ORDER BY created_at, task_id LIMIT 200
) t ORDER BY created_at, task_id;

-- name: tree
-- The task $1 and its descendants, children before their parents. Their messages are counted up to $2.
SELECT task_id, (SELECT count(*) FROM (SELECT FROM postbus.outbox m WHERE m.task_id = t.task_id LIMIT $2) own) AS size
FROM postbus._subtree($1) WITH ORDINALITY t (task_id, place) ORDER BY place DESC;

-- name: old_messages
-- Among the $3 messages after position $2, those with no task that were published before $1.
SELECT max(position), bool_or(published_at < $1),
    array_agg(message_id) FILTER (WHERE task_id IS NULL AND published_at < $1)
FROM (SELECT * FROM postbus.outbox WHERE position > $2 ORDER BY position LIMIT $3) page;

-- name: judge_tasks
-- Why each task of $1 must stay, or null if it may go. $2 is the cutoff. $3, $4 and $5 say whether dead letters,
-- timed-out tasks and unrouted messages may go. $6 are the agents whose work is spared. The rules that this calls are
-- in bus/_sql/pruning.sql. A join reads the results of all its tasks at its end, also of those that it has counted.
WITH joined AS MATERIALIZED (
    SELECT id FROM postbus._steps s, unnest((
        SELECT task_ids FROM postbus._joins j WHERE j.delivery_id = s.delivery_id AND j.name = s.name)) id
    WHERE s.status = 'waiting' AND s.awaits >= 'postbus.join:' AND s.awaits < 'postbus.join;' AND id = ANY ($1)
        AND ((SELECT state <> 'dead' OR NOT $3 FROM postbus._deliveries d WHERE d.id = s.delivery_id)
            OR NOT $4 AND (SELECT may_reopen FROM postbus._task_endings WHERE task_id = s.task_id))
)
SELECT t.task_id AS id, CASE
    WHEN t.is_unfinished THEN 'unfinished'
    WHEN cardinality($6::text[]) > 0 AND (SELECT true FROM postbus.outbox m WHERE task_id = t.task_id
        AND EXISTS (SELECT FROM postbus._is_spared(m.message_id, m.sender, $6)) LIMIT 1) THEN 'spared'
    WHEN t.finished_at >= $2
        OR (SELECT true FROM postbus.outbox WHERE task_id = t.task_id AND published_at >= $2 LIMIT 1)
        OR (SELECT true FROM postbus.inbox WHERE task_id = t.task_id AND handled_at >= $2 LIMIT 1)
        OR (SELECT true FROM postbus._failures WHERE task_id = t.task_id AND failed_at >= $2 LIMIT 1)
        OR (SELECT true FROM postbus._withdrawn WHERE task_id = t.task_id AND withdrawn_at >= $2 LIMIT 1)
        OR (SELECT true FROM postbus._signals WHERE task_id = t.task_id AND sent_at >= $2 LIMIT 1) THEN 'recent'
    WHEN NOT $4 AND t.may_reopen THEN 'timed_out'
    WHEN NOT $3 AND t.has_deliveries THEN 'dead_letters'
    WHEN NOT $5 AND (SELECT true FROM postbus.outbox m WHERE task_id = t.task_id
        AND (SELECT true FROM postbus._unrouted WHERE message_id = m.message_id) LIMIT 1) THEN 'unrouted'
    WHEN t.task_id IN (SELECT id FROM joined) THEN 'in_use'
    -- The task that started this one may go on.
    WHEN (SELECT (SELECT EXISTS (SELECT FROM postbus._may_go_on(cause.task_id, $3, $4))
                FROM postbus.outbox cause WHERE cause.message_id = first.caused_by)
            FROM postbus.outbox first WHERE first.message_id = 'postbus.start:' || t.task_id)
        OR (SELECT true FROM postbus.inbox i WHERE task_id = t.task_id AND ordinal IS NOT NULL
            AND EXISTS (SELECT FROM postbus._history_in_use(i.agent, i.tenant, i.key, i.task_id, $2, $3, $4)) LIMIT 1)
        -- A message with no task, or a subscription that names the instance, can reach an ended task's mailbox.
        OR (SELECT true FROM postbus._states s
            WHERE agent = ANY (array(SELECT name FROM postbus._agents WHERE per = 'task')) AND key = t.task_id
                AND tenant = (SELECT tenant FROM postbus._tasks WHERE task_id = t.task_id)
                AND EXISTS (SELECT FROM postbus._mailbox_in_use(s.agent, s.tenant, s.key, $2, $3)) LIMIT 1)
        OR EXISTS (SELECT FROM postbus._chat_stopped_turn_in_use(t.task_id, $2, $3, $4))
        OR (SELECT true FROM postbus._chat_entries e WHERE task_id = t.task_id
            AND EXISTS (SELECT FROM postbus._chat_entry_in_use(e.id, e.tenant, e.conversation, $2, $3, $4))
            LIMIT 1) THEN 'in_use'
    END AS kept
FROM postbus._task_endings t WHERE t.task_id = ANY ($1);

-- name: judge_messages
-- As judge_tasks, for messages with no task. An index of deliveries by message would slow every exchange, so a batch
-- takes one pass over them.
WITH live AS MATERIALIZED (
    SELECT id, message_id, state, runs FROM postbus._deliveries
    WHERE task_id IS NULL AND (message_id = ANY ($1) OR runs > 0)
), failed AS MATERIALIZED (
    SELECT id, message_id,
        (SELECT true FROM postbus._failures WHERE delivery_id = live.id AND failed_at >= $2 LIMIT 1) AS recently
    FROM live WHERE state = 'dead'
), awaited AS MATERIALIZED (
    SELECT unnest(array(SELECT awaits FROM postbus._steps WHERE delivery_id = live.id AND kind = 'ask')) AS message_id
    FROM live WHERE runs > 0 AND (NOT $3 OR id NOT IN (SELECT id FROM failed WHERE recently IS NULL))
)
SELECT m.message_id AS id, CASE
    WHEN m.message_id IN (SELECT message_id FROM live WHERE state <> 'dead') THEN 'unfinished'
    WHEN cardinality($6::text[]) > 0 AND (EXISTS (SELECT FROM postbus._is_spared(m.message_id, m.sender, $6))
        -- An event of the bus belongs to whoever the message that it reports belongs to.
        OR m.sender = 'postbus' AND (SELECT true FROM postbus.outbox WHERE message_id = m.caused_by)) THEN 'spared'
    WHEN m.message_id IN (SELECT message_id FROM failed WHERE recently)
        OR (SELECT true FROM postbus.inbox WHERE message_id = m.message_id AND handled_at >= $2 LIMIT 1)
        OR (SELECT true FROM postbus._withdrawn WHERE message_id = m.message_id AND withdrawn_at >= $2 LIMIT 1)
        THEN 'recent'
    WHEN NOT $3 AND m.message_id IN (SELECT message_id FROM failed) THEN 'dead_letters'
    WHEN NOT $5 AND (SELECT true FROM postbus._unrouted WHERE message_id = m.message_id) THEN 'unrouted'
    WHEN m.wants_reply AND m.message_id IN (SELECT message_id FROM awaited)
        OR (SELECT true FROM postbus.inbox i WHERE message_id = m.message_id AND ordinal IS NOT NULL
            AND EXISTS (SELECT FROM postbus._history_in_use(i.agent, i.tenant, i.key, i.task_id, $2, $3, $4)) LIMIT 1)
        OR (SELECT true FROM postbus._chat_entries e WHERE message_id = m.message_id AND task_id IS NULL
            AND EXISTS (SELECT FROM postbus._chat_entry_in_use(e.id, e.tenant, e.conversation, $2, $3, $4))
            LIMIT 1) THEN 'in_use'
    END AS kept
FROM postbus.outbox m WHERE m.message_id = ANY ($1) AND m.task_id IS NULL AND m.published_at < $2;

-- name: is_unfinished
SELECT is_unfinished FROM postbus._task_endings WHERE task_id = $1;

-- name: parents_of_others
-- Those of the tasks $1 that have a child which is not among them.
SELECT id FROM unnest($1::text[]) id
WHERE (SELECT true FROM postbus._tasks WHERE parent_id = id AND task_id || '' <> ALL ($1) LIMIT 1);

-- name: count_messages_of_tasks
SELECT count(*) FROM postbus.outbox WHERE task_id = ANY ($1);

-- name: hold_off_routing
-- A backfill or a new subscription could deliver a message that is being removed.
SELECT pg_advisory_xact_lock_shared(hashtext('postbus.routing'), 0);

-- name: lock_dead_letters_of_tasks
SELECT id, held, task_id AS owner FROM postbus._deliveries
WHERE task_id = ANY ($1) AND state = 'dead' ORDER BY id FOR UPDATE;

-- name: lock_dead_letters_of_messages
SELECT id, held, message_id AS owner FROM postbus._deliveries
WHERE message_id = ANY ($1) AND state = 'dead' ORDER BY id FOR UPDATE;

-- name: lock_tasks
-- A locked task is skipped: a publisher, a replay, a stream of its events or another prune has it.
SELECT task_id FROM (SELECT task_id FROM postbus._tasks WHERE task_id = ANY ($1) FOR UPDATE SKIP LOCKED) locked
WHERE pg_try_advisory_xact_lock(hashtext('postbus.prune'), postbus._prune_bucket(task_id))
    AND pg_try_advisory_xact_lock(hashtext('postbus.events'), hashtext(task_id));

-- name: lock_messages
SELECT message_id FROM postbus.outbox WHERE message_id = ANY ($1) FOR UPDATE SKIP LOCKED;

-- name: free_mailboxes
SELECT postbus._withdraw_deliveries($1, 'pruned');

-- name: delete_tasks
-- Returns how many messages went. A test checks that no table with a task_id column is forgotten.
WITH unrouted AS (
    DELETE FROM postbus._unrouted
    WHERE message_id = ANY (array(SELECT message_id FROM postbus.outbox WHERE task_id = ANY ($1)))
), hub_topics AS (
    -- A hub whose program died still has its members' subscriptions.
    SELECT postbus._chat_hub_topic(tenant, key, name) AS topic FROM postbus._chat_hubs WHERE task_id = ANY ($1)
), hub_subscriptions AS (
    DELETE FROM postbus._subscribers WHERE topic = ANY (array(SELECT topic FROM hub_topics))
), states AS (
    DELETE FROM postbus._states s USING postbus._tasks t
    WHERE t.task_id = ANY ($1) AND agent = ANY (array(SELECT name FROM postbus._agents WHERE per IS NOT NULL))
        AND s.tenant = t.tenant AND s.key = t.task_id
        -- A key is the task's id by default, so each task leaves a state for each per-key agent. Such a state goes
        -- only if it is empty, and its mailbox has served no other task.
        AND (agent = ANY (array(SELECT name FROM postbus._agents WHERE per = 'task'))
            OR coalesce(state, '{}') = '{}' AND (SELECT true FROM postbus.inbox
                WHERE agent = s.agent AND tenant = s.tenant AND key = s.key
                AND ordinal IS NOT NULL AND (task_id = ANY ($1)) IS NOT TRUE LIMIT 1) IS NULL)
        -- A run-time subscription that names the instance means that someone still counts on its state.
        AND (agent, s.key) NOT IN (SELECT agent, key FROM postbus._subscribers
            WHERE key IS NOT NULL AND topic NOT IN (SELECT topic FROM hub_topics))
), messages AS (DELETE FROM postbus.outbox WHERE task_id = ANY ($1) RETURNING 1),
handled AS (DELETE FROM postbus.inbox WHERE task_id = ANY ($1)),
dead AS (DELETE FROM postbus._deliveries WHERE task_id = ANY ($1)),
withdrawn AS (DELETE FROM postbus._withdrawn WHERE task_id = ANY ($1)),
failures AS (DELETE FROM postbus._failures WHERE task_id = ANY ($1)),
steps AS (DELETE FROM postbus._steps WHERE task_id = ANY ($1)),
not_done AS (DELETE FROM postbus._steps_not_done WHERE task_id = ANY ($1)),
signals AS (DELETE FROM postbus._signals WHERE task_id = ANY ($1)),
actions AS (DELETE FROM postbus._task_log WHERE task_id = ANY ($1)),
chunks AS (DELETE FROM postbus._chunks WHERE task_id = ANY ($1)),
usage AS (DELETE FROM postbus._usage WHERE task_id = ANY ($1)),
entries_and_their_histories AS (DELETE FROM postbus._chat_entries WHERE task_id = ANY ($1)),
hubs AS (DELETE FROM postbus._chat_hubs WHERE task_id = ANY ($1)),
hub_calls AS (DELETE FROM postbus._chat_hub_calls WHERE task_id = ANY ($1)),
events AS (DELETE FROM postbus._task_events WHERE task_id = ANY ($1)),
tasks AS (DELETE FROM postbus._tasks WHERE task_id = ANY ($1))
SELECT count(*) FROM messages;

-- name: delete_messages
-- A corrected payload gives one delivery two messages. Failures go with their own, and steps with the last.
WITH handled AS (
    DELETE FROM postbus.inbox WHERE message_id = ANY ($1) RETURNING delivery_id
), withdrawn AS (
    DELETE FROM postbus._withdrawn WHERE message_id = ANY ($1) RETURNING delivery_id, reason
), dead AS (
    DELETE FROM postbus._deliveries WHERE message_id = ANY ($1) AND state = 'dead' RETURNING id
), ended AS (
    SELECT delivery_id, true AS is_last FROM handled UNION ALL SELECT id, true FROM dead
    UNION ALL SELECT delivery_id, NOT starts_with(reason, 'replaced by ') FROM withdrawn
), steps AS (
    DELETE FROM postbus._steps WHERE delivery_id = ANY (array(SELECT delivery_id FROM ended WHERE is_last))
), not_done AS (
    DELETE FROM postbus._steps_not_done WHERE delivery_id = ANY (array(SELECT delivery_id FROM ended WHERE is_last))
), failures AS (
    DELETE FROM postbus._failures
    WHERE delivery_id = ANY (array(SELECT delivery_id FROM ended)) AND message_id = ANY ($1)
), unrouted AS (
    DELETE FROM postbus._unrouted WHERE message_id = ANY ($1)
), entries AS (
    DELETE FROM postbus._chat_entries WHERE message_id = ANY ($1) AND task_id IS NULL
), hub_calls AS (
    DELETE FROM postbus._chat_hub_calls WHERE message_id = ANY ($1)
), messages AS (
    DELETE FROM postbus.outbox WHERE message_id = ANY ($1) RETURNING 1
)
SELECT count(*) FROM messages;

-- name: delete_loose_rows
-- A batch of the rows from before $1 that belong to neither a task nor a message. Returns no row if none was left.
-- $2 are the agents whose work is spared.
WITH usage AS (
    DELETE FROM postbus._usage WHERE id = ANY (array(
        SELECT id FROM postbus._usage WHERE task_id IS NULL AND at < $1 AND agent <> ALL ($2::text[])
        ORDER BY at LIMIT 2000 FOR UPDATE SKIP LOCKED))
    RETURNING 1
), actions AS (
    DELETE FROM postbus._task_log WHERE id = ANY (array(
        SELECT id FROM postbus._task_log WHERE task_id IS NULL AND at < $1 AND cardinality($2) = 0
        ORDER BY at LIMIT 2000 FOR UPDATE SKIP LOCKED))
    RETURNING 1
), entries AS (
    DELETE FROM postbus._chat_entries WHERE id = ANY (array(
        SELECT id FROM postbus._chat_entries e WHERE task_id IS NULL AND message_id IS NULL AND said_at < $1
            AND (SELECT said_at < $1 AND task_id IS NULL FROM postbus._chat_entries
                WHERE conversation = e.conversation AND tenant = e.tenant ORDER BY position DESC LIMIT 1)
            AND NOT EXISTS (SELECT FROM postbus._chat_entry_awaited(e.id, false))
            AND (SELECT true FROM postbus._chat_histories WHERE said = e.id AND agent = ANY ($2) LIMIT 1) IS NULL
        LIMIT 2000 FOR UPDATE SKIP LOCKED))
    RETURNING 1
)
SELECT true WHERE EXISTS (SELECT FROM usage) OR EXISTS (SELECT FROM actions) OR EXISTS (SELECT FROM entries);
