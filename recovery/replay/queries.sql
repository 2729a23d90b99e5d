-- Unless a comment or the statement says otherwise, $1 is the ids of the deliveries.

-- name: now
SELECT postbus._clock();

-- name: addresses
-- The key under which each delivery runs again, as its agent may have gained or changed its state. A key that a
-- subscription chose stays. `handled` says that the instance has the message already.
SELECT d.id, d.message_id, d.task_id, d.agent, k.key, d.type, a.per IS NOT NULL AS has_state,
    EXISTS (SELECT FROM postbus.inbox i WHERE (i.message_id, i.agent, i.key) = (d.message_id, d.agent, k.key))
    OR k.key <> d.key AND (d.message_id, d.agent, k.key) IN (
        SELECT message_id, agent, key FROM postbus._withdrawn
        UNION ALL SELECT message_id, agent, key FROM postbus._deliveries) AS handled
FROM postbus._deliveries d LEFT JOIN postbus._agents a ON a.name = d.agent
LEFT JOIN postbus.outbox m USING (message_id),
LATERAL (SELECT CASE
    WHEN d.held OR a.per IS NULL OR (d.key = m.key OR d.key = d.task_id) IS NOT TRUE
        OR EXISTS (SELECT FROM postbus._subscribers s WHERE s.agent = d.agent AND s.key = d.key) THEN d.key
    ELSE coalesce(postbus._instance(a.per, NULL, m.key, d.task_id), d.key) END AS key) k
WHERE d.id = ANY ($1) ORDER BY d.id;

-- name: make_ready
-- $4 is the present. A ready row needs no mailbox lock: a claimer parks it if it is not at the head.
WITH readied AS (
    UPDATE postbus._deliveries d SET state = 'ready', attempts = 0, crashes = 0, key = r.key,
        due_at = greatest(d.due_at, $4), run_at = greatest(d.due_at, $4), held = d.held AND r.has_state,
        mailbox = CASE WHEN r.has_state THEN postbus._mailbox(d.agent, d.tenant, r.key) END
    FROM unnest($1::bigint[], $2::text[], $3::boolean[]) r (id, key, has_state) WHERE d.id = r.id
    RETURNING d.id, d.key
)
UPDATE postbus._steps s SET key = r.key FROM readied r WHERE s.delivery_id = r.id AND s.key <> r.key;

-- name: notify_workers
SELECT postbus._notify_unclaimed($1);

-- name: is_over_for_handlers
-- Whether the dead letter of the message $1, the agent $2 and the key $3 is in a task that has ended, and is no undo,
-- event or clean-up.
SELECT t.outcome IS NOT NULL AND NOT (t.halt IS NOT NULL AND (d.after_end OR d.stopping))
FROM postbus._deliveries d JOIN postbus._tasks t USING (task_id)
WHERE d.message_id = $1 AND d.agent = $2 AND d.key = $3 AND d.state = 'dead';

-- name: withdrawn_by_time_outs
-- What reopening the tasks $1 would bring back, with the columns of find_deliveries. That includes the deliveries that
-- have yet to clean up.
SELECT w.*, l.ref, l.error FROM (
    SELECT w.delivery_id AS id, message_id, w.task_id, w.agent, w.key, m.type, m.after_end, false AS stopping,
        nullif(m.tenant, '') AS tenant
    FROM postbus._withdrawn w JOIN postbus.outbox m USING (message_id) WHERE w.task_id = ANY ($1) AND w.reason = 'timed_out'
    UNION ALL
    SELECT id, message_id, task_id, agent, key, type, after_end, stopping, nullif(tenant, '') FROM postbus._deliveries
    WHERE task_id = ANY ($1) AND stopping AND state <> 'dead'
) w, postbus._listed(w.id) l ORDER BY w.id;

-- name: copy_message
-- Stores message $1 again as $2, with the payload $3 and the recipient $4. Unlike a publish, the copy is neither
-- routed nor counted against a budget: it takes over deliveries that exist.
INSERT INTO postbus.outbox (
    message_id, payload, recipient, caused_by, published_at,
    task_id, topic, key, type, sender, sender_key, depth, priority, wants_reply, after_end, trace, unchecked, tenant)
SELECT $2, $3, $4, message_id, postbus._clock(),
    task_id, topic, key, type, sender, sender_key, depth, priority, wants_reply, after_end, trace, unchecked, tenant
FROM postbus.outbox WHERE message_id = $1 RETURNING wants_reply, task_id;

-- name: repoint_deliveries
WITH replaced AS (
    INSERT INTO postbus._withdrawn (delivery_id, withdrawn_at, attempts, message_id, agent, key, task_id, reason)
    SELECT id, postbus._clock(), attempts, message_id, agent, key, task_id, 'replaced by ' || $2
    FROM postbus._deliveries WHERE id = ANY ($1)
)
UPDATE postbus._deliveries SET message_id = $2 WHERE id = ANY ($1);

-- name: repoint_asks
UPDATE postbus._steps SET awaits = $2 WHERE kind = 'ask' AND awaits = $1 AND ($3::text IS NULL OR task_id = $3);

-- name: drop_rests
-- A step counts its attempts by the rests between them.
DELETE FROM postbus._steps WHERE delivery_id = ANY ($1) AND kind = 'sleep' AND subject = 'retry';

-- name: unanswered_waits
SELECT array(SELECT position FROM postbus._steps s WHERE delivery_id = ANY ($1) AND postbus._is_unanswered(s));

-- name: drop_withdrawn_asks
-- Of the asks at the positions $2. The request of such an ask will never be answered.
DELETE FROM postbus._steps s WHERE delivery_id = ANY ($1) AND position IN (SELECT unnest($2::bigint[]))
    AND EXISTS (SELECT FROM postbus._withdrawn w WHERE w.message_id = s.awaits)
RETURNING delivery_id, position, name;

-- name: renew_waits
-- The asks and joins at the positions $2 wait again, with their whole time-outs from the present, $3. One that had
-- ended is abandoned until the handler reaches it, and keeps `seen`: Record.may_stand_in then lets mended code ask
-- otherwise. A join is opened afresh.
WITH renewed AS (
    UPDATE postbus._steps SET status = CASE WHEN status IN ('failed', 'done') THEN 'abandoned' ELSE status END,
        result = NULL, error = NULL, finished_at = NULL, started_at = $3, wake_at = $3::timestamptz + (wake_at - started_at)
    WHERE delivery_id = ANY ($1) AND position IN (SELECT unnest($2::bigint[])) RETURNING delivery_id, name
)
DELETE FROM postbus._joins WHERE delivery_id = ANY ($1) AND (delivery_id, name) IN (SELECT * FROM renewed);

-- name: reused_steps
SELECT delivery_id, position, name FROM postbus._steps s
WHERE delivery_id = ANY ($1) AND status IN ('done', 'failed', 'timed_out') AND postbus._is_shown(s);

-- name: undos_around
-- The steps whose undos a halt has set going, above the task $1 or in the tree that was halted with it.
SELECT u.status = 'done', array_agg(DISTINCT u.step)
FROM postbus._tasks t,
    unnest(t.ancestors || array(SELECT task_id FROM postbus._subtree(coalesce(t.halted_by, t.task_id)))) each (id),
    LATERAL (SELECT step, status FROM postbus.undos WHERE task_id = each.id OFFSET 0) u
WHERE t.task_id = $1 AND u.status <> 'stored' GROUP BY 1 ORDER BY 1 DESC;
